"""Measures the fused kernels' tile sizes and routes on this GPU: python -m bench.tune --seconds 600

It climbs from the table that is there, spends its tries on the kernels that take the longest, and accepts a faster
setting only if it gives the same results.
"""

import importlib
import json
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch
import triton
from triton.runtime.jit import MockTensor

from ocularshards.machine import usable_cores
from ocularshards.models.backbones import make_backbone
from ocularshards.models.fused import networks, tiles

VALUES = {
    "BM": (4, 8, 16, 32, 64, 128, 256),
    "BN": (16, 32, 64, 128, 256),
    "BK": (16, 32, 64, 128, 256),
    "BC": (16, 32, 64, 128, 256),
    "ROWS": (4, 8, 15, 29, 57, 113),
    "STAGES": (1, 2, 3, 4),
    "WHOLE": (0, 1),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": (1, 2, 3, 4, 5),
}
WAVES = (1, 2, 3, 4, 6, 8, 16)
OUTPUTS = ("out", "winners", "moments", "totals", "sums", "dx", "dw")


@dataclass
class Launch:
    kernel: Any
    grid: tiles.Grid
    arguments: dict[str, Any]
    best: dict[str, int]
    microseconds: float = float("inf")
    # How often a pass makes it whatever the route, and the routes that make it.
    uses: int = 0
    tried: set[str] = field(default_factory=set)
    # Whether the table had nothing for it, so that it has the most to gain.
    new: bool = False

    def fitted(self, sizes: Mapping[str, int]) -> dict[str, int] | None:
        """`sizes` cut down to this shape, unless they would never fit in registers."""
        given, sizes = self.arguments, dict(sizes)
        lengths = {"BN": given.get("N", 0), "BK": given.get("RUN", given["C"]) * given.get("SIZE", 1), "BC": given["C"]}
        sizes |= {name: min(sizes[name], tiles.block(length, 256)) for name, length in lengths.items() if name in sizes}
        if "ROWS" in sizes:
            sizes["ROWS"] = min(sizes["ROWS"], next(rows for rows in VALUES["ROWS"] if rows >= min(113, given["OH"])))
        threads = 32 * sizes["num_warps"]
        if "BC" in sizes:
            return sizes if 2 <= sizes["BM"] * sizes["BC"] / threads <= (8 if "ROWS" in sizes else 32) else None
        if self.kernel.__name__ == "dense_weights":
            sizes["BN"] = tiles.block(given["N"], 256) if given["dx"] is not None else sizes["BN"]
            sizes["WHOLE"] *= given["sums"] is not None
        m, n, k = sizes["BM"], sizes["BN"], sizes["BK"]
        summed = {"dense_forward": m * n, "project_forward": 0}.get(self.kernel.__name__, m * k)
        return sizes if m >= 16 and max(m * n, m * k, n * k, 2 * summed * sizes["WHOLE"]) <= 128 * threads else None

    def run(self, sizes: Mapping[str, int]) -> None:
        tiles.start(self.kernel, self.grid, sizes, self.arguments)

    def results(self, sizes: Mapping[str, int]) -> list[torch.Tensor]:
        names = (*OUTPUTS, "y") if "moments" in self.arguments else OUTPUTS
        outputs = [self.arguments[name] for name in names if self.arguments.get(name) is not None]
        outputs = outputs[-1:] if self.kernel.__name__ == "pool_backward" else outputs
        for output in outputs:
            output.zero_()
        self.run(sizes)
        return [output.to(torch.float32, copy=True) for output in outputs]

    def refill(self) -> None:
        """Launches share tensors, so what one has summed into would otherwise be another's input."""
        for value in self.arguments.values():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                value.normal_()

    def attempt(self, sizes: dict[str, int]) -> None:
        variants = [sizes | {"WAVES": waves} for waves in WAVES] if "WAVES" in sizes else [sizes]
        self.run(sizes)
        quickest = min(variants, key=lambda variant: microseconds(lambda: self.run(variant), 1))
        if (taken := microseconds(lambda: self.run(quickest), 5)) < 0.99 * self.microseconds:
            self.refill()
            pairs = zip(self.results(quickest), self.results(self.best), strict=True)
            if all((found - expected).norm() <= 0.01 * expected.norm() for found, expected in pairs):
                self.best, self.microseconds = quickest, taken
            else:
                click.echo(f"Other results, so not used: {self.kernel.__name__} {quickest}")


@dataclass
class Fork:
    """The routes of one layer's backward pass, and the launches that each makes."""

    routes: Mapping[str, Callable[[], Any]]
    launches: dict[str, list[str]]
    uses: int = 0
    microseconds: dict[str, float] = field(default_factory=dict)


@cache
def _cache_filler() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.int8, device="cuda")


def microseconds(run: Callable[[], Any], repeats: int) -> float:
    """The median with a cold cache. Clearing it also keeps the GPU busy while Python launches."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    _cache_filler().zero_()
    for start, end in events:
        _cache_filler().zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return float(sorted(1000 * start.elapsed_time(end) for start, end in events)[repeats // 2])


def record(nets: tuple[str, ...], batch_size: int, device: str = "cuda") -> tuple[dict[str, Launch], dict[str, Fork]]:
    """Every launch that the networks' passes could make, by its key in the table."""
    launches: dict[str, Launch] = {}
    forks: dict[str, Fork] = {}
    inside: list[list[str]] = []

    def launch(kernel: Any, shape: str, grid: tiles.Grid, default: tiles.Tiles, **arguments: Any) -> None:
        key = f"{kernel.__name__} {shape}"
        launches.setdefault(key, Launch(kernel, grid, arguments, dict(tiles.measured().get(key, default))))
        launches[key].new = key not in tiles.measured()
        if inside:
            inside[-1].append(key)
        else:
            launches[key].uses += 1

    def route(shape: str, default: str, routes: Mapping[str, Callable[[], Any]]) -> Any:
        fork = forks.setdefault(f"route {shape}", Fork(routes, {}))
        fork.uses += 1
        for name, take in routes.items():
            inside.append([])
            result = take()
            fork.launches[name] = inside.pop()
        return result

    with mock.patch.multiple(tiles, launch=launch, route=route):
        for net in nets:
            backbone = make_backbone(net).to(device).to(memory_format=torch.channels_last)
            images = torch.randn(batch_size, 113, 113, 3, device=device).half().permute(0, 3, 1, 2)
            networks.features(net, backbone, images).sum().backward()
    return launches, forks


def _compile(module: str, name: str, arguments: dict[str, Any], sizes: dict[str, int]) -> bool:
    """In a worker, into Triton's cache on the disk."""
    stand_ins = {
        key: MockTensor(value) if isinstance(value, torch.dtype) else value for key, value in arguments.items()
    }
    try:
        kernel = getattr(importlib.import_module(module), name)
        kernel.run(grid=(1,), warmup=True, **stand_ins, **{key: size for key, size in sizes.items() if key != "WAVES"})
    except Exception:  # Some settings are beyond the compiler.
        return False
    return True


def try_all(pool: Any, trials: list[tuple[Launch, dict[str, int]]], seconds: float) -> None:
    futures = {}
    for launch, sizes in trials:
        kinds = {
            key: value.dtype if isinstance(value, torch.Tensor) else value for key, value in launch.arguments.items()
        }
        futures[pool.submit(_compile, launch.kernel.fn.__module__, launch.kernel.__name__, kinds, sizes)] = (
            launch,
            sizes,
        )
    with suppress(TimeoutError):
        for future in as_completed(futures, seconds):
            with suppress(triton.OutOfResources):
                if future.result():
                    futures[future][0].attempt(futures[future][1])
    for future in futures:
        future.cancel()


def weights(launches: dict[str, Launch], forks: dict[str, Fork]) -> dict[str, float]:
    """The time that each launch costs a pass. On a route that is behind, it counts for much less."""
    uses = {key: float(launch.uses) for key, launch in launches.items()}
    for fork in forks.values():
        for name, keys in fork.launches.items():
            for key in keys:
                uses[key] += fork.uses * (min(fork.microseconds.values()) / fork.microseconds[name]) ** 3
    return {
        key: (uses[key] * min(launch.microseconds, 1e4)) ** 0.7 * (3 if launch.new else 1)
        for key, launch in launches.items()
    }


def proposals(launches: dict[str, Launch], shares: dict[str, float]) -> Iterator[tuple[Launch, dict[str, int]]]:
    """A step or two from a launch's best sizes, or the best sizes of the same kernel at another shape."""
    for key in random.choices(list(shares), list(shares.values()), k=20_000):
        launch = launches[key]
        if random.random() < 0.3:
            sizes = dict(random.choice([other for other in launches.values() if other.kernel is launch.kernel]).best)
        else:
            sizes, names = dict(launch.best), [name for name in launch.best if name in VALUES]
            for name in random.sample(names, random.choice((1, 1, 2, 2, 3))):
                nearest = sorted(
                    {*VALUES[name]} - {sizes[name]},
                    key=lambda value: max(value, sizes[name]) / max(0.5, min(value, sizes[name])),
                )
                sizes[name] = random.choice(nearest[:2])
        if (fitted := launch.fitted(sizes)) and (
            label := str(sorted((fitted | {"WAVES": 0}).items()))
        ) not in launch.tried:
            launch.tried.add(label)
            yield launch, fitted


def settle_routes(launches: dict[str, Launch], forks: dict[str, Fork]) -> dict[str, Any]:
    """Time each route whole. Returns the table, which the kernels now use."""
    table = tiles.measured()
    table.clear()
    table |= {key: launch.best for key, launch in launches.items()}
    for key, fork in forks.items():
        for name, take in fork.routes.items():
            take()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                take()
                graph.capture_end()
            fork.microseconds[name] = microseconds(graph.replay, 5)
        table[key] = min(fork.microseconds, key=fork.microseconds.__getitem__)
    torch.cuda.empty_cache()
    return table


@click.command(help=__doc__)
@click.option("--batch-size", default=128, show_default=True)
@click.option("--seconds", default=600.0, show_default=True)
@click.option("--out", default=tiles.TABLE, type=click.Path(path_type=Path), help="Default: the package's own table.")
def main(batch_size: int, seconds: float, out: Path) -> None:
    end, workers = time.monotonic() + seconds, max(1, usable_cores() - 1)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    for _ in range(workers):
        pool.submit(int)
    launches, forks = record(tuple(networks.NETWORKS), batch_size)
    try_all(pool, [(launch, launch.best) for launch in launches.values()], 600)
    while True:
        table = settle_routes(launches, forks)
        out.write_text(
            "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table)) + "\n}\n"
        )
        total = sum(launch.uses * launch.microseconds for launch in launches.values() if launch.uses)
        total += sum(fork.uses * min(fork.microseconds.values()) for fork in forks.values())
        click.echo(
            f"{total / 1000:.2f} ms for one pass of each, after {sum(len(each.tried) for each in launches.values())} "
            "tries"
        )
        if (left := end - time.monotonic()) < 5:
            break
        until = time.monotonic() + min(left, 45)
        shares = weights(launches, forks)
        while (left := until - time.monotonic()) > 2:
            try_all(
                pool,
                [trial for trial, _ in zip(proposals(launches, shares), range(16 * workers), strict=False)],
                min(left, 16),
            )
    times = {key: [each.uses, round(each.microseconds)] for key, each in launches.items()}
    times |= {key: [fork.uses, *map(round, fork.microseconds.values())] for key, fork in forks.items()}
    out.with_suffix(".times").write_text("".join(f"{key}: {values}\n" for key, values in times.items()))
    # A compiler that is stuck on a setting would keep its worker for minutes.
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)


if __name__ == "__main__":
    main()
