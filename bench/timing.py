"""Timing contenders side by side."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from ocularshards.base.progress import log
from ocularshards.options import TrainOptions

OURS = "ocularshards"
# Does some work, and returns how much. A string in its place says why it cannot run here.
Contender = Callable[[], float] | str


@dataclass(frozen=True, slots=True)
class Settings:
    scratch: Path
    photos: Path | None
    data: Path | None
    detector: Path | None
    simd_python: Path | None
    peers_python: Path | None
    weed: Path | None
    count: int
    nets: tuple[str, ...]
    batch_sizes: tuple[int, ...]
    repeats: int
    cases: tuple[str, ...]
    recipe: str = "paper"
    peers: tuple[str, ...] = ()
    earlier: Path | None = None

    def wants(self, case: str) -> bool:
        return not self.cases or any(part in case for part in self.cases)

    def wants_peer(self, name: str) -> bool:
        return not self.peers or name in self.peers

    def trainings(self, usual_batch_sizes: Sequence[int]) -> Iterator[tuple[TrainOptions, int, str]]:
        """Yield each network at each batch size: its options, that size, and the name of the case."""
        recipe = "" if self.recipe == "paper" else f", {self.recipe}"
        for net, batch_size in product(self.nets, self.batch_sizes or usual_batch_sizes):
            yield TrainOptions(net=net, recipe=self.recipe), batch_size, f"{net}, batch {batch_size}{recipe}"


@dataclass(slots=True)
class Race:
    stage: str
    case: str
    unit: str
    # For each contender, its rate in each round.
    rates: dict[str, list[float]] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    facts: dict[str, float | str] = field(default_factory=dict)
    # Whether the figures are costs in place of rates, so that less is better.
    cost: bool = False

    def rate(self, name: str = OURS) -> float:
        return statistics.median(self.rates[name])

    def ratios(self, name: str) -> list[float]:
        """Return ours over `name`, round by round, so that a drifting machine cancels. For a cost, the inverse."""
        pairs = zip(self.rates[OURS], self.rates[name], strict=True)
        return [theirs / ours if self.cost else ours / theirs for ours, theirs in pairs]


@dataclass(frozen=True)
class Measure[T]:
    """One figure from the result of a run."""

    stage: str
    unit: str
    of: Callable[[T], float]
    cost: bool = False


def _turns[T](runnable: Sequence[T], rounds: range) -> Iterator[tuple[int, T]]:
    return ((number, one) for number in rounds for one in runnable[:: -1 if number % 2 else 1])


def log_figures(race: Race) -> None:
    figures = "; ".join(f"{name} {race.rate(name):,.{2 if race.cost else 0}f}" for name in race.rates)
    log.info("%s, %s: %s %s", race.stage, race.case, figures, race.unit)


def race(
    stage: str,
    case: str,
    unit: str,
    contenders: Mapping[str, Contender],
    repeats: int,
    *,
    warm_up: bool = True,
    before: Callable[[], None] = lambda: None,
    facts: Mapping[str, float | str] | None = None,
) -> Race:
    """Run every contender once a round, in an order that turns around from one round to the next.

    `before` is called before each run, and is not timed.
    """
    result = Race(stage, case, unit, not_run={name: why for name, why in contenders.items() if isinstance(why, str)})
    result.facts |= facts or {}
    runnable = [(name, run) for name, run in contenders.items() if not isinstance(run, str)]
    result.rates = {name: [] for name, _ in runnable}
    for number, (name, run) in _turns(runnable, range(-warm_up, repeats)):
        before()
        started = time.perf_counter()
        amount = run()
        if number >= 0:
            result.rates[name].append(amount / (time.perf_counter() - started))
    log_figures(result)
    return result


def measured[T](
    case: str, measures: Sequence[Measure[T]], contenders: Mapping[str, Callable[[], T] | str], repeats: int
) -> list[Race]:
    """Race contenders that time themselves, and return a race for each measure, all from the same runs."""
    not_run = {name: why for name, why in contenders.items() if isinstance(why, str)}
    runnable = [(name, run) for name, run in contenders.items() if not isinstance(run, str)]
    results: dict[str, list[T]] = {name: [] for name, _ in runnable}
    for _, (name, run) in _turns(runnable, range(repeats)):
        results[name].append(run())
    races = []
    for measure in measures:
        figures = {name: list(map(measure.of, runs)) for name, runs in results.items()}
        races.append(Race(measure.stage, case, measure.unit, figures, dict(not_run), cost=measure.cost))
        log_figures(races[-1])
    return races
