"""Whether this machine can train and run models, and how fast. It works in any install, with or without torch."""

import os
import platform
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal

import numpy as np

from ocularshards import __version__
from ocularshards.base.progress import log
from ocularshards.base.threads import usable_cores
from ocularshards.errors import OcularshardsError, needs, one_line
from ocularshards.hardware.cpu import processor
from ocularshards.hardware.gpus import describe_gpus
from ocularshards.options import TrainOptions

_PACKAGES = r"numpy|torch|torchvision|triton|onnxruntime(-gpu)?|nvidia-(dali|cudnn|nccl)-\w+"
_REINSTALL = "Install ocularshards afresh in a new environment, with the extra that docs/gpus.md names for your driver."
_ONNX_GPU = 'pip uninstall onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]"'
# A convolution needs cuDNN, which a provider may load only at its first run.
_CONVOLUTION = """
<ir_version: 10, opset_import: ["" : 18]>
trial (float[1, 1, 3, 3] x) => (float[1, 1, 1, 1] y) { y = Conv(x, x) }
"""


@dataclass(frozen=True, slots=True)
class Check:
    """What came of trying one thing. It is skipped where an optional package is not installed."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    # What was found, or the cause of a failure and its remedy.
    detail: str
    # Under torchrun, the rank that this comes from.
    rank: int = 0


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The installed versions, the hardware, and what came of each check."""

    versions: dict[str, str]
    cpu: str
    # Each with its memory and its driver.
    gpus: list[str]
    checks: list[Check]

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)


def doctor(options: TrainOptions | None = None) -> Diagnosis:
    """Try what training and ONNX files need of this machine, with no data. Under torchrun, call it on every rank.

    Args:
        options: Those of the run to try, such as its network, recipe, batch and device.
    """
    options = options or TrainOptions()
    checks = [
        _check("torch", "eval", partial(_try_torch, options), _REINSTALL),
        _check("ONNX Runtime", "infer", partial(_try_onnx, options), f"{_REINSTALL} For a GPU, then run: {_ONNX_GPU}"),
    ]
    if checks[0].status != "failed":
        checks = _with_training(checks, options)
    return Diagnosis(_versions(), f"{processor()}, {usable_cores()} core(s)", describe_gpus(), checks)


def _check(name: str, extra: str, attempt: Callable[[], str], remedy: str) -> Check:
    """Run `attempt`, which says what it has found. Our own errors hold their remedy, and others get `remedy`."""
    log.info("Trying %s.", name)
    made = partial(Check, name, rank=int(os.environ.get("RANK", "0")))
    try:
        with needs(extra):
            return made("ok", attempt())
    except OcularshardsError as error:
        is_absent = isinstance(error.__cause__, ModuleNotFoundError)
        return made("skipped" if is_absent else "failed", " ".join(str(error).split()))
    except Exception as error:  # A broken library or driver raises any kind.
        return made("failed", f"{one_line(error)}. {remedy}")


def _try_torch(options: TrainOptions) -> str:
    import torch

    # It fails at its import if it was built for another torch or another CUDA.
    import torchvision  # noqa: F401

    from ocularshards.hardware.torch import choose_device

    device = choose_device(options.device, int(os.environ.get("LOCAL_RANK", "0")))
    if device.type == "cpu":
        return "It runs on the CPU."
    capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
    name = torch.cuda.get_device_name(device)
    return f"It runs on the {name}, of compute capability {capability}, with CUDA {torch.version.cuda}."


def _try_onnx(options: TrainOptions) -> str:
    from onnx import parser

    from ocularshards.hardware.onnx import open_session, usable_gpus

    # Without onnxruntime-gpu, which is optional, training on a GPU still works.
    gpus, has_idle_gpu = usable_gpus("cpu" if options.device == "cpu" else "auto")
    gpu = int(os.environ.get("LOCAL_RANK", "0")) % gpus if gpus else None
    try:
        session = open_session(Path("a convolution"), gpu, parser.parse_model(_CONVOLUTION).SerializeToString())
    except OcularshardsError as error:
        # The file is sound, so the install is at fault.
        raise RuntimeError(error) from None
    (result,) = session.run(None, {"x": np.full((1, 1, 3, 3), 2, np.float32)})
    if not np.isclose(result.item(), 36):
        raise RuntimeError(f"a convolution gives {result.item()} in place of 36")
    advice = f" To use the GPU, run: {_ONNX_GPU}" if has_idle_gpu else ""
    return f"It runs on the {'GPU' if gpus else 'CPU'}.{advice}"


def _with_training(checks: list[Check], options: TrainOptions) -> list[Check]:
    """Add the checks of training. Every rank then gets the first failure of each check on any rank."""
    with ExitStack() as stack:
        joined = []

        def start() -> str:
            from ocularshards.training.rehearsal import rehearsing

            joined.append(stack.enter_context(rehearsing(options)))
            return f"It starts with DALI, on {joined[0].ranks.size} rank(s)."

        checks = [*checks, _check("training", "train", start, _REINSTALL)]
        for rehearsal in joined:
            checks += [_check(name, "train", attempt, remedy) for name, attempt, remedy in rehearsal.trials()]
            for number, check in enumerate(checks):
                if failure := rehearsal.ranks.first_of(check.detail if check.status == "failed" else None):
                    checks[number] = Check(check.name, "failed", failure[1], rank=failure[0])
    return checks


def _versions() -> dict[str, str]:
    installed = {(each.name or "").lower().replace("_", "-"): each for each in metadata.distributions()}
    packages = {name: each.version for name, each in sorted(installed.items()) if re.fullmatch(_PACKAGES, name)}
    return {"ocularshards": __version__, "python": platform.python_version(), "system": platform.platform(), **packages}
