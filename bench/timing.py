"""Timing contenders side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ocularshards.progress import log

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
    count: int
    nets: tuple[str, ...]
    batch_sizes: tuple[int, ...]
    repeats: int
    cases: tuple[str, ...]

    def wants(self, case: str) -> bool:
        return not self.cases or any(part in case for part in self.cases)


@dataclass(slots=True)
class Race:
    stage: str
    case: str
    unit: str
    # For each contender, its rate in each round.
    rates: dict[str, list[float]] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    facts: dict[str, float | str] = field(default_factory=dict)

    def rate(self, name: str = OURS) -> float:
        return statistics.median(self.rates[name])

    def ratios(self, name: str) -> list[float]:
        """Ours over `name`, round by round, so that a drifting machine cancels."""
        return [ours / theirs for ours, theirs in zip(self.rates[OURS], self.rates[name], strict=True)]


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
    """Each round runs every contender once, in an order that turns around from one round to the next.

    `before` is called before each run, and is not timed.
    """
    result = Race(stage, case, unit, not_run={name: why for name, why in contenders.items() if isinstance(why, str)})
    result.facts |= facts or {}
    runnable = [(name, run) for name, run in contenders.items() if not isinstance(run, str)]
    result.rates = {name: [] for name, _ in runnable}
    for number in range(-warm_up, repeats):
        for name, run in runnable[:: -1 if number % 2 else 1]:
            before()
            started = time.perf_counter()
            amount = run()
            if number >= 0:
                result.rates[name].append(amount / (time.perf_counter() - started))
    log.info("%s, %s: %s %s", stage, case, "; ".join(f"{name} {result.rate(name):,.0f}" for name in result.rates), unit)
    return result
