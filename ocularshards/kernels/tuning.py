"""Tuning: a random local search for tile sizes that are faster on this GPU and give the same results."""

import importlib
import random
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import loky
import torch
import triton
from torch import nn

from ocularshards.base.progress import log
from ocularshards.base.threads import usable_cores
from ocularshards.kernels import launching, tiles
from ocularshards.kernels.gemm import dense_forward, dense_weight_grad
from ocularshards.kernels.pooling import pool_backward


@cache
def _cache_filler() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.int8, device="cuda")


def microseconds(run: Callable[[], Any], repeats: int) -> float:
    """Return the median time of `repeats` calls of `run`, each with a cold cache.

    Clearing the cache also keeps the GPU busy while Python launches.
    """
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    _cache_filler().zero_()
    for start, end in events:
        _cache_filler().zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    milliseconds = sorted(start.elapsed_time(end) for start, end in events)
    return 1000 * float(milliseconds[repeats // 2])


def captured_microseconds(run: Callable[[], Any]) -> float:
    """Return the time of `run` as in a captured step, where the host's time does not count."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run()
        torch.cuda.synchronize()
        graph.capture_begin()
        run()
        graph.capture_end()
    return microseconds(graph.replay, 5)


CANDIDATES = {
    "BM": (4, 8, 16, 32, 64, 128, 256),
    "BN": (16, 32, 64, 128, 256),
    "BK": (16, 32, 64, 128, 256),
    "BC": (16, 32, 64, 128, 256),
    "ROWS": (4, 8, 15, 29, 57, 113),
    "STAGES": (1, 2, 3, 4),
    "DEFER_SUM": (0, 1),
    "PREFETCH_SKIP": (0, 1),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": (1, 2, 3, 4, 5),
    "maxnreg": (128, 168, 255),
}
WAVES = (1, 2, 3, 4, 6, 8, 16)
# The arguments that the tuned kernels write, but for the two that `Launch.results` tells apart.
OUTPUTS = ("out", "moments", "channel_sums", "grad_sums", "dx", "dw")


@dataclass
class Launch:
    """One key of the table: a kernel, the arguments of one of its launches, and the best sizes so far."""

    kernel: Any
    grid: tiles.Grid
    arguments: dict[str, Any]
    best: dict[str, int]
    microseconds: float = float("inf")
    # How often a pass makes it whatever the algorithms.
    uses: int = 0
    tried: set[str] = field(default_factory=set)
    # Whether the table had nothing for it, so that it has the most to gain.
    new: bool = False

    def fitted(self, sizes: Mapping[str, int]) -> dict[str, int] | None:
        """Return `sizes` cut down to this shape, or None if they would never fit in registers."""
        given, sizes = self.arguments, dict(sizes)
        patch = given["KH"] * given["KROW"] if "KROW" in given else given["C"]
        for name, length in {"BN": given.get("N", 0), "BK": patch, "BC": given["C"]}.items():
            if name in sizes:
                sizes[name] = min(sizes[name], tiles.block_size(length, 256))
        if "ROWS" in sizes:
            all_rows = next((rows for rows in CANDIDATES["ROWS"] if rows >= given["OH"]), CANDIDATES["ROWS"][-1])
            sizes["ROWS"] = min(sizes["ROWS"], all_rows)
        if self.kernel is dense_weight_grad:
            if given["dx"] is not None:
                sizes["BN"] = tiles.block_size(given["N"], 256)
            if given["grad_sums"] is None:
                sizes["DEFER_SUM"] = 0
        return sizes if self._fits_registers(sizes) else None

    def _fits_registers(self, sizes: Mapping[str, int]) -> bool:
        threads = 32 * sizes["num_warps"]
        if "BC" in sizes:
            # The depthwise kernels, which have ROWS, keep many tiles at once.
            most_per_thread = 8 if "ROWS" in sizes else 32
            return 2 <= sizes["BM"] * sizes["BC"] / threads <= most_per_thread
        m, n, k = sizes["BM"], sizes["BN"], sizes["BK"]
        summed_tile = m * n if self.kernel is dense_forward else m * k
        deferred = 2 * summed_tile if sizes.get("DEFER_SUM") else 0
        return m >= 16 and max(m * n, m * k, n * k, deferred) <= 128 * threads

    def run(self, sizes: Mapping[str, int]) -> None:
        launching.dispatch(self.kernel, self.grid(sizes), sizes, self.arguments)

    def results(self, sizes: Mapping[str, int]) -> list[torch.Tensor]:
        """Return copies of all that a launch with these `sizes` writes."""
        names = list(OUTPUTS)
        # Forward kernels write these two, and backward ones read them.
        if "moments" in self.arguments:
            names.append("y")
        if self.kernel is not pool_backward:
            names.append("argmax")
        outputs = [self.arguments[name] for name in names if self.arguments.get(name) is not None]
        for output in outputs:
            output.zero_()
        self.run(sizes)
        return [output.to(torch.float32, copy=True) for output in outputs]

    def randomize(self) -> None:
        """Refill the tensors. Launches share them, so what one has summed into would otherwise be another's input."""
        for value in self.arguments.values():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                value.normal_()

    def shrink_to_fit(self) -> None:
        """Shrink the first sizes until they run on this card, since all others' results are compared with theirs."""
        self.best = dict(launching.dispatch_fitting(self.kernel, self.grid, self.best, self.arguments))

    def attempt(self, sizes: dict[str, int]) -> None:
        """Time `sizes` at each number of waves, and keep the fastest if it beats the best with the same results.

        Sizes that spill registers are timed too: on an H100, most of ResNet50's fastest do.
        """
        variants = [sizes | {"WAVES": waves} for waves in WAVES] if "WAVES" in sizes else [sizes]
        # A first launch loads the kernel, and is not timed.
        self.run(sizes)
        quickest = min(variants, key=lambda variant: microseconds(lambda: self.run(variant), 1))
        taken = microseconds(lambda: self.run(quickest), 5)
        if taken < 0.99 * self.microseconds:
            self.randomize()
            pairs = zip(self.results(quickest), self.results(self.best), strict=True)
            if all((found - expected).norm() <= 0.01 * expected.norm() for found, expected in pairs):
                self.best, self.microseconds = quickest, taken
            else:
                log.warning("Other results, so not used: %s %s", self.kernel.__name__, quickest)


@dataclass
class Alternatives:
    """The algorithms for one layer's backward pass, and the launches that each makes."""

    algorithms: launching.Algorithms[Any]
    launches: dict[str, list[str]] = field(default_factory=dict)
    uses: int = 0
    microseconds: dict[str, float] = field(default_factory=dict)


class Recording:
    """The launches that a pass could make, and its choices of algorithm, by their keys in the table."""

    def __init__(self) -> None:
        self.launches: dict[str, Launch] = {}
        self.alternatives: dict[str, Alternatives] = {}
        # The launches of the algorithm that is being recorded.
        self._algorithm_launches: list[str] | None = None

    def launch(self, kernel: Any, tiling: tiles.Tiling, arguments: dict[str, Any]) -> None:
        """Note a launch, in place of `launching.launch`."""
        key = f"{kernel.__name__} {tiling.key}"
        table = tiles.measured()
        sizes = dict(table.get(key, tiling.default))
        # The search overwrites a launch's tensors, so it gets copies of those that are the network's own weights.
        copies = {name: value.detach().clone() for name, value in arguments.items() if isinstance(value, nn.Parameter)}
        noted = Launch(kernel, tiling.grid, arguments | copies, sizes, new=key not in table)
        launch = self.launches.setdefault(key, noted)
        if self._algorithm_launches is None:
            launch.uses += 1
        else:
            self._algorithm_launches.append(key)

    def run_fastest[T](self, key: str, default: str, algorithms: launching.Algorithms[T]) -> T:
        """Note the launches of every algorithm, in place of `launching.run_fastest`."""
        found = self.alternatives.setdefault(f"algorithm {key}", Alternatives(algorithms))
        found.uses += 1
        for name, run in algorithms.items():
            self._algorithm_launches = found.launches[name] = []
            result = run()
        self._algorithm_launches = None
        return result

    def microseconds(self) -> float:
        """Return what the tuned launches of a pass add up to."""
        alone = sum(launch.uses * launch.microseconds for launch in self.launches.values() if launch.uses)
        return alone + sum(each.uses * min(each.microseconds.values()) for each in self.alternatives.values())

    def shares(self) -> dict[str, float]:
        """Return each launch's share of the tries, by the time that it costs a pass.

        In a slower algorithm it gets fewer.
        """
        uses = {key: float(launch.uses) for key, launch in self.launches.items()}
        for each in self.alternatives.values():
            for name, keys in each.launches.items():
                relative_speed = min(each.microseconds.values()) / each.microseconds[name]
                for key in keys:
                    uses[key] += each.uses * relative_speed**3
        shares = {}
        for key, launch in self.launches.items():
            cost = uses[key] * min(launch.microseconds, 1e4)
            shares[key] = cost**0.7 * (3 if launch.new else 1)
        return shares


def proposals(launches: dict[str, Launch], shares: dict[str, float]) -> Iterator[tuple[Launch, dict[str, int]]]:
    """Yield untried sizes: a step or two from a launch's best, or the best of the same kernel at another shape.

    Args:
        launches: By their keys.
        shares: How often to pick each key, relative to the others.
    """
    for key in random.choices(list(shares), list(shares.values()), k=20_000):
        launch = launches[key]
        if random.random() < 0.3:
            same_kernel = [other for other in launches.values() if other.kernel is launch.kernel]
            sizes = launch.fitted(random.choice(same_kernel).best)
        else:
            sizes = launch.fitted(_neighbour(launch.best))
        if sizes is None:
            continue
        # Each try times all the numbers of waves.
        label = str(sorted(tiles.kernel_options(sizes).items()))
        if label not in launch.tried:
            launch.tried.add(label)
            yield launch, sizes


def _neighbour(best: Mapping[str, int]) -> dict[str, int]:
    """Return `best` with up to three sizes each moved to one of the two candidates that are nearest by ratio."""
    sizes = dict(best)
    names = [name for name in best if name in CANDIDATES]
    for name in random.sample(names, random.choice((1, 1, 2, 2, 3))):
        now = best[name]
        ratios = {other: max(other, now) / max(0.5, min(other, now)) for other in CANDIDATES[name] if other != now}
        nearest = sorted(ratios, key=ratios.__getitem__)
        sizes[name] = random.choice(nearest[:2])
    return sizes


Trial = tuple[Launch, dict[str, int]]
# How often the table is saved, and how long one batch of candidates may take to compile.
_ROUND_SECONDS, _BATCH_SECONDS = 45, 16


def tune_network(net: str, recording: Recording, seconds: float, kept: dict[str, Any], out: Path) -> None:
    """Search for faster tile sizes and algorithms for one network, in rounds.

    Args:
        net: The network's name, for the log.
        recording: One of its passes, forwards and backwards.
        seconds: How long to search.
        kept: The table so far, to which the results are added.
        out: Where to write that table after each round.
    """
    launches = recording.launches.values()
    end = time.monotonic() + seconds
    try:
        _try_all([(launch, launch.best) for launch in launches], 600)
        for launch in launches:
            if launch.microseconds == float("inf"):
                launch.shrink_to_fit()
                launch.attempt(launch.best)
        while True:
            kept |= _choose_algorithms(recording)
            tiles.write_table(out, kept)
            tries = sum(len(launch.tried) for launch in launches)
            log.info("%s: %.2f ms in the tuned kernels, after %d tries.", net, recording.microseconds() / 1000, tries)
            round_end = min(end, time.monotonic() + _ROUND_SECONDS)
            if round_end - time.monotonic() < 2:
                return
            shares = recording.shares()
            while (left := round_end - time.monotonic()) > 1:
                trials = list(islice(proposals(recording.launches, shares), 16 * _workers()))
                _try_all(trials, min(left, _BATCH_SECONDS))
    finally:
        # A compiler that is stuck on a setting would keep its worker for minutes.
        _compilers().shutdown(kill_workers=True)


def _choose_algorithms(recording: Recording) -> dict[str, Any]:
    """Time each algorithm from end to end, with the best sizes so far. Returns the table, now in use."""
    table: dict[str, Any] = {key: launch.best for key, launch in recording.launches.items()}
    tiles.measured().update(table)
    for key, each in recording.alternatives.items():
        each.microseconds = {name: captured_microseconds(run) for name, run in each.algorithms.items()}
        table[key] = min(each.microseconds, key=each.microseconds.__getitem__)
    tiles.measured().update(table)
    torch.cuda.empty_cache()
    return table


def _workers() -> int:
    """Return how many processes compile. Each opens the GPU, which takes some hundreds of megabytes there."""
    gigabytes = torch.cuda.get_device_properties().total_memory >> 30 if torch.cuda.is_available() else 0
    return max(1, min(usable_cores() - 1, gigabytes // 4))


def _compilers() -> Any:
    """Return the same pool each time, or a new one where a compiler has crashed."""
    return loky.get_reusable_executor(_workers(), timeout=600)


def _try_all(trials: list[Trial], seconds: float) -> None:
    """Compile on other cores, and time each candidate here as it arrives."""
    futures = {}
    with suppress(TimeoutError, BrokenExecutor):
        pool = _compilers()
        for launch, sizes in trials:
            # The compiler needs only a tensor's type.
            arguments = {
                key: torch.empty(0, dtype=value.dtype, device="meta") if isinstance(value, torch.Tensor) else value
                for key, value in launch.arguments.items()
            }
            future = pool.submit(_compile, launch.kernel.fn.__module__, launch.kernel.__name__, arguments, sizes)
            futures[future] = launch, sizes
        for future in as_completed(futures, seconds):
            launch, sizes = futures[future]
            with suppress(triton.OutOfResources):
                if future.result():
                    launch.attempt(sizes)
    for future in futures:
        future.cancel()


def _compile(module: str, name: str, arguments: dict[str, Any], sizes: dict[str, int]) -> bool:
    """Compile a kernel into Triton's cache on the disk, in a worker. Return whether that worked."""
    try:
        kernel = getattr(importlib.import_module(module), name)
        kernel.warmup(grid=(1,), **arguments, **tiles.kernel_options(sizes))
    except Exception:  # Some settings are beyond the compiler.
        return False
    return True
