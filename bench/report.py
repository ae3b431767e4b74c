"""The results as JSON, and as Markdown with a chart for each stage."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench.timing import OURS, Race
from bench.train import RESIDENT
from ocularshards.evaluation.results import grouped
from ocularshards.report.formats import Table, markdown

EPOCH = 1_907_572
# Crops/s if each convolution's input and output crossed an H100's memory three times at 3.0 TB/s. A model.
H100_CEILINGS = {"squeezenet": 111_000, "mobilenetv2": 35_000, "resnet50": 21_000}


def _derived(race: Race, races: Sequence[Race], gpu: str) -> dict[str, float | str]:
    if OURS not in race.rates:
        return {}
    if race.stage == "step":
        return {"lost to loading": f"{1 - statistics.median(race.ratios(RESIDENT)):.1%}"}
    if race.stage != "train":
        return {}
    facts: dict[str, float | str] = {"hours an epoch": round(EPOCH / race.rate() / 3600, 3)}
    ceiling = H100_CEILINGS.get(race.case.partition(",")[0])
    if "H100" in gpu and ceiling:
        facts["share of the ceiling"] = f"{race.rate() / ceiling:.0%}"
    steps = [other.rate(RESIDENT) for other in races if (other.stage, other.case) == ("step", race.case)]
    for load, step in zip((other.rate() for other in races if other.stage == "load"), steps, strict=False):
        facts["limited by"] = "the step" if step < load else "loading"
    return facts


def _spread(values: Sequence[float], layout: str) -> str:
    return f"{statistics.median(values):{layout}} ({min(values):{layout}} to {max(values):{layout}})"


def _rows(race: Race) -> Iterator[list[str]]:
    facts = ", ".join(f"{name}: {value}" for name, value in race.facts.items())
    for name, rates in race.rates.items():
        ratio = "" if name == OURS else _spread(race.ratios(name), ".2f")
        yield [
            race.case,
            name,
            _spread(rates, ".2f" if race.cost else ",.0f" if min(rates) > 100 else ".1f"),
            ratio,
            facts if name == OURS else "",
        ]
    for name, reason in race.not_run.items():
        yield [race.case, name, "not run", "", reason]


def _chart(races: Sequence[Race], path: Path) -> None:
    bars = [(f"{race.case}: {name}", race.ratios(name)) for race in races for name in race.rates if name != OURS][::-1]
    medians = [statistics.median(ratios) for _, ratios in bars]
    errors = [
        [abs(end(ratios) - median) for (_, ratios), median in zip(bars, medians, strict=True)] for end in (min, max)
    ]
    figure = Figure(figsize=(9, 1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.add_subplot(xlabel=f"{races[0].stage}: how many times as fast ocularshards is")
    axes.bar_label(axes.barh([name for name, _ in bars], medians, xerr=errors), fmt="%.2f", padding=4)
    axes.axvline(1, color="black", lw=0.8)
    axes.margins(x=0.12)
    figure.savefig(path)


def write(out: Path, races: Sequence[Race], environment: dict[str, Any]) -> str:
    """Write the results, and return the Markdown."""
    out.mkdir(parents=True, exist_ok=True)
    for race in races:
        race.facts |= _derived(race, races, environment["hardware"]["gpu"] or "")
    records = [
        asdict(race) | {"ratios": {name: race.ratios(name) for name in race.rates if name != OURS}} for race in races
    ]
    (out / "bench.json").write_text(json.dumps(environment | {"races": records}, indent=2))
    tables = []
    for stage in grouped(races, lambda race: race.stage):
        name = stage[0].stage
        if charted := any(len(race.rates) > 1 for race in stage):
            _chart(stage, out / f"{name}.png")
        ratio = "it over ours" if stage[0].cost else "ours over it"
        header = ["case", "contender", f"{stage[0].unit}: median (range)", ratio, ""]
        rows = [row for race in stage for row in _rows(race)]
        tables.append(Table(name, header, rows, 2, f"![{name}]({name}.png)" if charted else ""))
    notes = [
        f"{group}: " + ", ".join(f"{key} {value}" for key, value in facts.items() if value)
        for group, facts in environment.items()
    ]
    (out / "bench.md").write_text(text := markdown("Benchmarks", notes, tables), encoding="utf-8")
    return text
