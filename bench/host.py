"""The host's time for a fused step that is not captured. It needs no GPU.

The whole step runs, with its head and its optimizer, on a batch of two small crops on the CPU. Triton's driver and the
operators of torch that do real arithmetic are stood in for, so what is left is the Python and the dispatch that a GPU
would wait for. The driver's own time for each launch comes on top of that.
"""

import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

from bench.no_gpu import stand_in_driver
from bench.steps import RATE, paper_step, untrained
from bench.timing import OURS, Race, Settings
from ocularshards.loading.loader import empty_batch
from ocularshards.models.backbones import FUSED
from ocularshards.training.step.routes import Route

_STEPS = 40


def _gradients(gradient: Tensor, inputs: Tensor, weights: Tensor, *_: Any) -> tuple[Tensor, Tensor, None]:
    return torch.empty_like(inputs), torch.empty_like(weights), None


_STAND_INS: dict[str, Callable[..., Any]] = {
    "zero_": lambda tensor: tensor,
    "mm": lambda left, right: left.new_empty(len(left), right.shape[1]),
    "convolution_backward": _gradients,
    "_foreach_copy_": lambda *_: None,
    "_fused_sgd_.tensor_lr": lambda *_, **__: None,
    "bernoulli_.float": lambda tensor, *_, **__: tensor,
    "copy_": lambda target, *_: target,
}


def races(settings: Settings) -> Iterator[Race]:
    for net in (net for net in settings.nets if net in FUSED):
        # The stand-ins last as long as their process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rates, launches = process.submit(measure, net, settings.repeats).result()
        facts: dict[str, float | str] = {"ms a step": round(1000 / statistics.median(rates), 2), "launches": launches}
        yield Race("host", f"{net}, fused, uncaptured", "steps/s", {OURS: rates}, facts=facts)


def measure(net: str, rounds: int) -> tuple[list[float], int]:
    """Return the steps a second in each round, and Triton's launches in a step."""
    torch.set_num_threads(1)
    images, labels = empty_batch(2, 33, torch.device("cpu"))
    step = paper_step(untrained(net, 8, 33), images.zero_(), labels.zero_())
    step.take(Route(fused=True))
    operators = torch.library.Library("aten", "IMPL")
    launches: list[None] = []
    with warnings.catch_warnings(action="ignore"):
        for name, stand_in in _STAND_INS.items():
            operators.impl(name, stand_in, "CPU")

    def seconds() -> float:
        launches.clear()
        started = time.perf_counter()
        step(RATE)
        return time.perf_counter() - started

    with stand_in_driver(lambda *_: launches.append(None)):
        seconds()
        return [1 / statistics.median(seconds() for _ in range(_STEPS)) for _ in range(rounds)], len(launches)
