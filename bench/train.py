"""Training: what loading costs the step, our step from shards beside stock PyTorch's, and scaling over ranks."""

import gc
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import get_args

import torch

from bench import inputs
from bench.baselines import training
from bench.steps import CLASSES, CPU_BATCH, RATE, fed, recipe_loader, repeating, steps_in_a_round, tuned_step
from bench.timing import OURS, Contender, Race, Settings, race
from ocularshards import ShardSet, TrainOptions
from ocularshards.hardware.torch import choose_device
from ocularshards.options import Decoder
from ocularshards.training.ranks import Ranks, join
from ocularshards.training.step.choice import choose_decoder
from ocularshards.training.step.step import Step

_CPU = torch.device("cpu")
RESIDENT = "one repeated batch"
_LAUNCHED = f"{RESIDENT}, --no-cuda-graph"


def _classes(shards: ShardSet) -> int:
    return max(CLASSES, shards.manifest.counts.classes)


def races(settings: Settings, stages: Sequence[str]) -> Iterator[Race]:
    """Yield the races of `step` and `train` together, so that each network is compiled once."""
    shards, gpu = inputs.shard_set(settings), torch.cuda.is_available()
    for options, batch_size, case in settings.trainings((128, 512) if gpu else (CPU_BATCH,)):
        yield from (_on_gpu if gpu else _on_cpu)(settings, stages, shards, options, batch_size, case)
        gc.collect()
        torch.compiler.reset()
        torch.cuda.empty_cache()


def _on_gpu(
    settings: Settings, stages: Sequence[str], shards: ShardSet, options: TrainOptions, batch_size: int, case: str
) -> Iterator[Race]:
    ranks, size = Ranks(choose_device("cuda")), shards.manifest.options.size
    steps = steps_in_a_round(options.net, batch_size, ranks.device)

    def timed(action: Callable[[], object], share: int = 1) -> Contender:
        return repeating(action, max(8, steps // share), batch_size, ranks.device)

    # Every capture comes before any pipeline starts.
    step, route = tuned_step(options, batch_size, ranks, _classes(shards), size)
    others = {RESIDENT: timed(lambda: step(RATE))}
    if "step" in stages and settings.wants_peer(_LAUNCHED):
        launched, _ = tuned_step(replace(options, cuda_graph=False), batch_size, ranks, _classes(shards), size)
        others[_LAUNCHED] = timed(lambda: launched(RATE))
    theirs = {
        name: training.gpu_step(options.net, _classes(shards), batch_size, size, graphed=graphed)
        for name, graphed in (("compiled, in a graph", True), ("eager bf16", False))
        if "train" in stages and settings.wants_peer(name)
    }
    usual = choose_decoder(options)
    ours = {OURS: timed(fed(step, recipe_loader(shards, options, batch_size, ranks)))}
    if "train" in stages:
        yield race(
            "train",
            case,
            "crops/s",
            ours | {name: timed(action, 2) for name, action in theirs.items()},
            settings.repeats,
            facts={"route": str(route)},
        )
    if "step" in stages:
        others |= {
            f"--decoder {decoder}": timed(fed(step, recipe_loader(shards, options, batch_size, ranks, decoder)))
            for decoder in get_args(Decoder)
            if decoder != usual and settings.wants_peer(f"--decoder {decoder}")
        }
        yield race("step", case, "crops/s", ours | others, settings.repeats, facts={"route": str(route)})


def _on_cpu(
    settings: Settings, stages: Sequence[str], shards: ShardSet, options: TrainOptions, batch_size: int, case: str
) -> Iterator[Race]:
    """Race on the CPU, with a process for each side, because ours changes how its process keeps memory."""
    case, steps = f"{case}, CPU", steps_in_a_round(options.net, batch_size, _CPU)
    with (
        tempfile.TemporaryDirectory(dir=settings.scratch) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as ours,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as theirs,
    ):
        rows = range(min(len(shards), steps * batch_size * (settings.repeats + 2)))
        for row, jpeg in zip(rows, shards.jpegs(rows), strict=True):
            (album := Path(folder, str(shards.labels[row]))).mkdir(exist_ok=True)
            (album / f"{row}.jpg").write_bytes(jpeg)

        def contender(pool: ProcessPoolExecutor, kind: str) -> Contender:
            return lambda: float(
                pool.submit(_cpu_round, kind, Path(shards.name), Path(folder), options, batch_size).result()
            )

        if "train" in stages:
            yield race(
                "train",
                case,
                "crops/s",
                {OURS: contender(ours, "fed"), "eager fp32": contender(theirs, "stock")},
                settings.repeats,
            )
        if "step" in stages:
            yield race(
                "step",
                case,
                "crops/s",
                {OURS: contender(ours, "fed"), RESIDENT: contender(ours, "resident")},
                settings.repeats,
            )


def _cpu_round(kind: str, data: Path, folder: Path, options: TrainOptions, batch_size: int) -> float:
    action = _cpu_actions(kind == "stock", data, folder, options, batch_size)[kind]
    return repeating(action, steps_in_a_round(options.net, batch_size, _CPU), batch_size, _CPU)()


@cache
def _cpu_actions(
    stock: bool, data: Path, folder: Path, options: TrainOptions, batch_size: int
) -> dict[str, Callable[[], None]]:
    shards = ShardSet(data)
    if stock:
        return {"stock": training.cpu_training(folder, options.net, _classes(shards), batch_size)}
    with join("cpu", 600) as ranks:
        step, _ = tuned_step(options, batch_size, ranks, _classes(shards), shards.manifest.options.size)
    return {"fed": fed(step, recipe_loader(shards, options, batch_size, ranks)), "resident": lambda: step(RATE)}


def scaling(settings: Settings, ranks: Ranks) -> Iterator[Race]:
    """Race all ranks as one run against the same ranks each on its own. The ratio is what the exchange leaves."""
    shards, gpu = inputs.shard_set(settings), ranks.device.type == "cuda"
    for options, batch_size, case in settings.trainings((128,) if gpu else (CPU_BATCH,)):
        variants = {OURS: (ranks, None), "each rank alone": (Ranks(ranks.device), None)}
        uncaptured = {"--no-cuda-graph": (ranks, False)} if gpu else {}
        steps: dict[str, Step] = {}
        routes: dict[str, float | str] = {}
        for name, (among, graph) in {**variants, **uncaptured}.items():
            variant, size = replace(options, cuda_graph=graph), shards.manifest.options.size
            steps[name], route = tuned_step(variant, batch_size, among, _classes(shards), size)
            routes[f"route of each rank, {name}"] = " ".join(ranks.gather(str(route)))
        loader = recipe_loader(shards, options, batch_size, ranks)
        times = steps_in_a_round(options.net, batch_size, ranks.device)
        rounds = {name: repeating(fed(step, loader), times, batch_size, ranks.device) for name, step in steps.items()}
        contenders: dict[str, Contender] = {name: partial(_on_all_ranks, run, ranks) for name, run in rounds.items()}
        yield race(
            "scaling", f"{case}, on each of {ranks.size} ranks", "crops/s", contenders, settings.repeats, facts=routes
        )
        for step in steps.values():
            step.release()


def _on_all_ranks(run: Callable[[], float], ranks: Ranks) -> float:
    return ranks.total(run())[0]
