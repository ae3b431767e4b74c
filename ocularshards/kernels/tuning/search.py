"""The launches of a pass, and a random climb from each one's best tile sizes to faster ones with the same results."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import triton

from ocularshards.kernels import launching, tiles
from ocularshards.kernels.tuning import timing
from ocularshards.progress import log

T = TypeVar("T")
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
    # How often a pass makes it whatever the algorithms.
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
        launching.start(self.kernel, self.grid, sizes, self.arguments)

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

    def shrink_to_fit(self) -> None:
        """The sizes that it starts from are the standard for all others' results, so they must run on this card."""
        while True:
            try:
                return self.run(self.best)
            except triton.OutOfResources:
                if (smaller := tiles.smaller(self.best)) is None:
                    raise
                self.best = dict(smaller)

    def attempt(self, sizes: dict[str, int]) -> None:
        variants = [sizes | {"WAVES": waves} for waves in WAVES] if "WAVES" in sizes else [sizes]
        self.run(sizes)
        quickest = min(variants, key=lambda variant: timing.microseconds(lambda: self.run(variant), 1))
        if (taken := timing.microseconds(lambda: self.run(quickest), 5)) < 0.99 * self.microseconds:
            self.refill()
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
    """Every launch that a pass could make, and every choice of algorithm, by their keys in the table."""

    def __init__(self) -> None:
        self.launches: dict[str, Launch] = {}
        self.alternatives: dict[str, Alternatives] = {}
        # The launches of the algorithm that is being recorded.
        self._within: list[str] | None = None

    def launch(self, kernel: Any, tiling: tiles.Tiling, arguments: dict[str, Any]) -> None:
        key, table = f"{kernel.__name__} {tiling.shape}", tiles.measured()
        sizes = dict(table.get(key, tiling.default))
        launch = self.launches.setdefault(key, Launch(kernel, tiling.grid, arguments, sizes, new=key not in table))
        if self._within is None:
            launch.uses += 1
        else:
            self._within.append(key)

    def fastest(self, shape: str, default: str, algorithms: launching.Algorithms[T]) -> T:
        found = self.alternatives.setdefault(f"algorithm {shape}", Alternatives(algorithms))
        found.uses += 1
        for name, run in algorithms.items():
            self._within = found.launches[name] = []
            result = run()
        self._within = None
        return result

    def microseconds(self) -> float:
        """What the tuned launches of a pass add up to."""
        alone = sum(launch.uses * launch.microseconds for launch in self.launches.values() if launch.uses)
        return alone + sum(each.uses * min(each.microseconds.values()) for each in self.alternatives.values())

    def shares(self) -> dict[str, float]:
        """Of the tries, by the time that each launch costs a pass. In an algorithm that is behind, that counts less."""
        uses = {key: float(launch.uses) for key, launch in self.launches.items()}
        for each in self.alternatives.values():
            for name, keys in each.launches.items():
                for key in keys:
                    uses[key] += each.uses * (min(each.microseconds.values()) / each.microseconds[name]) ** 3
        return {
            key: (uses[key] * min(launch.microseconds, 1e4)) ** 0.7 * (3 if launch.new else 1)
            for key, launch in self.launches.items()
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
        if (fitted := launch.fitted(sizes)) is None:
            continue
        # Each try times all the numbers of waves.
        if (label := str(sorted((fitted | {"WAVES": 0}).items()))) not in launch.tried:
            launch.tried.add(label)
            yield launch, fitted
