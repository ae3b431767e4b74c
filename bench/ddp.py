"""What the route of several GPUs costs on one card: DDP in a group of one rank, beside the step of one GPU.

No gradient leaves the card, so this is the cost of DDP's buckets and of the cuts in the compiled graph.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch

from bench.steps import CPU_BATCH, RATE, group_of_one, repeating, steps_in_a_round, tuned_step
from bench.timing import OURS, Contender, Race, Settings, race
from ocularshards import TrainOptions
from ocularshards.training.ranks import join

# In a contender's process: its round, and what it has to undo.
_rounds: list[Callable[[], float]] = []
_cleanup = ExitStack()


def races(settings: Settings) -> Iterator[Race]:
    """Yield the races, with a process for each side, or the second would reuse the first one's compiled graph."""
    for options, batch_size, case in settings.trainings((128,) if torch.cuda.is_available() else (CPU_BATCH,)):
        contenders: dict[str, Contender] = {}
        routes: dict[str, float | str] = {}
        with ExitStack() as processes:
            for name, joined in ((OURS, True), ("without DDP", False)):
                process = processes.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                processes.callback(process.submit, _close)
                routes[f"route, {name}"] = process.submit(_prepare, options, batch_size, joined).result()
                contenders[name] = partial(_round_in, process)
            yield race("ddp", case, "crops/s", contenders, settings.repeats, facts=routes)


def _round_in(process: ProcessPoolExecutor) -> float:
    return process.submit(_round).result()


def _prepare(options: TrainOptions, batch_size: int, joined: bool) -> str:
    """Prepare this process's step, and return its route."""
    ranks = _cleanup.enter_context(join("auto", options.timeout))
    if joined:
        ranks = _cleanup.enter_context(group_of_one(ranks.device))
    step, route = tuned_step(options, batch_size, ranks)
    _cleanup.callback(step.release)
    steps = steps_in_a_round(options.net, batch_size, ranks.device)
    _rounds.append(repeating(partial(step, RATE), steps, batch_size, ranks.device))
    return str(route)


def _round() -> float:
    return _rounds[0]()


def _close() -> None:
    _cleanup.close()
