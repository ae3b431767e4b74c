"""Running a kernel's test in Triton's interpreter or on a GPU.

The interpreter must be chosen before the kernels are imported, and other tests import them without it. So the CPU's
cases run in one worker process, which they share.
"""

import functools
import importlib
from typing import NamedTuple
from unittest import mock

import loky
import pytest
import torch

from ocularshards.kernels import tiles

# Of the norm of an error, relative to that of the exact result.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


class Target(NamedTuple):
    device: str
    dtype: torch.dtype

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def zeros(self, *shape):
        return torch.zeros(shape, device=self.device)

    def assert_close(self, name, found, expected):
        assert found.shape == expected.shape, f"{name} has the shape {found.shape}, not {expected.shape}"
        found, expected = found.detach().double(), expected.detach().double()
        error = float((found - expected).norm() / expected.norm())
        assert error < TOLERANCES[self.dtype], f"{name} is off by {error:.2g} of its norm"


# The interpreter has no arithmetic in bfloat16.
TARGETS = [
    pytest.param(Target("cpu", torch.float32), id="cpu-float32"),
    pytest.param(Target("cpu", torch.float16), id="cpu-float16"),
    pytest.param(Target("cuda", torch.float32), id="cuda-float32", marks=pytest.mark.gpu),
    pytest.param(Target("cuda", torch.bfloat16), id="cuda-bfloat16", marks=pytest.mark.gpu),
]


def _prepare_worker():
    torch.set_num_threads(1)
    # This fills new tensors with NaN, which shows any value that a kernel leaves unwritten.
    torch.use_deterministic_algorithms(True)


@functools.cache
def _worker():
    environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return loky.ProcessPoolExecutor(1, initializer=_prepare_worker, env=environment)


def interpreted(function, *arguments):
    """Call a module's function in the worker."""
    return _worker().submit(function, *arguments).result(timeout=600)


def stop_worker():
    if _worker.cache_info().currsize:
        _worker().shutdown(kill_workers=True)
        _worker.cache_clear()


def _run_body(module, name, arguments):
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def on_each_target(test):
    """Parametrize a test by `target`. It can take other parameters, and no fixtures."""

    @functools.wraps(test)
    def run(**arguments):
        if arguments["target"].device == "cpu":
            interpreted(_run_body, test.__module__, test.__name__, arguments)
        else:
            _run_body(test.__module__, test.__name__, arguments)

    return pytest.mark.parametrize("target", TARGETS)(run)


def tuned(algorithm=None, **sizes):
    """As if the tables gave this algorithm, and these sizes for every kernel that has them."""

    class Table(dict):
        def get(self, key, default):
            if key.startswith("algorithm"):
                return algorithm or default
            return {name: sizes.get(name, size) for name, size in default.items()}

    return mock.patch.object(tiles, "measured", Table)
