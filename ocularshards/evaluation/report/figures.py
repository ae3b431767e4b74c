"""The report's figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from ocularshards.evaluation.fusion import SCALINGS, WEIGHTS
from ocularshards.evaluation.report.tables import METRIC_NAMES
from ocularshards.evaluation.results import Curves, Findings, Identification, Result, WeightSweep, grouped

# Names are text, never mathematics; and publishers refuse Type 3 fonts.
STYLE: Any = {
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_PERCENTS = (0.01, 0.1, 1, 5, 20, 50, 80)
_MOST_SWEEPS, _MOST_BARS = 10, 24


@dataclass(frozen=True, slots=True)
class Plot:
    name: str
    caption: str
    figure: Figure


def plots(findings: Findings) -> Iterator[Plot]:
    if findings.identifications:
        yield Plot("cmc", "CMC curves by cosine, with their 95% intervals.", _cmc(findings.identifications))
    for curves in grouped(findings.curves, lambda each: each.metric):
        metric, name = curves[0].metric, METRIC_NAMES[curves[0].metric]
        yield Plot(
            f"det-{metric}", f"DET curves by {name}, on normal-deviate axes. The EER is on the diagonal.", _det(curves)
        )
        last = [own[-1] for own in grouped(curves, lambda each: each.model)]
        yield Plot(f"scores-{metric}", f"Genuine and impostor scores by {name}.", _distributions(last))
        if sweeps := [sweep for sweep in findings.sweeps if sweep.metric == metric]:
            caption = (
                f"Fusion by {name} as a·first + (1 − a)·second, for up to the {_MOST_SWEEPS} best pairs. "
                "A weight that is "
                "picked on the test set flatters, so the tables use equal ones."
            )
            group = sweeps[-1].group
            yield Plot(f"sweeps-{metric}", caption, _sweeps([sweep for sweep in sweeps if sweep.group == group]))
            results = [result for result in findings.results if (result.metric, result.group) == (metric, group)]
            yield Plot(
                f"fusion-{metric}", f"Single models and the best fusions with equal weights, by {name}.", _bars(results)
            )


def _panels(count: int, columns: int, height: float = 3.5) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(5, 3.3 * columns), height * rows + 0.5), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _legend(figure: Figure, lines: dict[str, Any]) -> None:
    # The space keeps a name that starts with an underscore from being left out.
    figure.legend(
        list(lines.values()), [f" {name}" for name in lines], loc="outside lower center", ncols=2, frameon=False
    )


def _deviates(rates: ArrayLike) -> NDArray[np.float64]:
    return np.array([NormalDist().inv_cdf(rate) for rate in np.clip(rates, 1e-7, 1 - 1e-7)])


def _det(curves: Sequence[Curves]) -> Figure:
    subsets, models = grouped(curves, lambda each: each.subset), list(dict.fromkeys(each.model for each in curves))
    figure, panels = _panels(len(subsets), 4)
    ticks, labels, lines = _deviates(np.array(_PERCENTS) / 100), [f"{percent:g}" for percent in _PERCENTS], {}
    for axes, own in zip(panels, subsets, strict=True):
        for each in own:
            number = models.index(each.model)
            style = ("-", "--", ":")[number // 10 % 3]
            lines[each.model] = axes.plot(_deviates(each.fmr), _deviates(each.fnmr), style, color=f"C{number}", lw=1.2)[
                0
            ]
        axes.plot(ticks, ticks, color="0.7", lw=0.6)
        axes.set_xticks(ticks, labels)
        axes.set_yticks(ticks, labels)
        axes.set(xlim=ticks[[0, -1]], ylim=ticks[[1, -1]], xlabel="FMR (%)", ylabel="FNMR (%)", title=own[0].subset)
        axes.grid(lw=0.3)
    _legend(figure, lines)
    return figure


def _cmc(results: Sequence[Identification]) -> Figure:
    figure, (axes,) = _panels(1, 1)
    lines = {}
    for number, each in enumerate(results):
        ranks = np.arange(1, len(each.cmc) + 1)
        lines[each.model] = axes.plot(ranks, each.cmc, color=f"C{number}", marker="os^vD"[number % 5], ms=3)[0]
        if each.cmc_interval:
            low, high = np.transpose(each.cmc_interval)
            axes.fill_between(ranks, low, high, color=f"C{number}", alpha=0.15, lw=0)
    axes.set(xlabel="rank", ylabel="identification rate (%)")
    axes.locator_params("x", integer=True)
    axes.grid(lw=0.3)
    _legend(figure, lines)
    return figure


def _distributions(curves: Sequence[Curves]) -> Figure:
    figure, panels = _panels(len(curves), 3, 2.4)
    for axes, each in zip(panels, curves, strict=True):
        kinds = zip(("genuine", "impostor"), each.densities, strict=True)
        areas = {kind: axes.stairs(100 * shares, each.edges, fill=True, alpha=0.55) for kind, shares in kinds}
        axes.set(title=f"{each.model}: {each.subset}", xlabel=METRIC_NAMES[each.metric], ylabel="pairs (%)")
        axes.locator_params("x", nbins=4)
    _legend(figure, areas)
    return figure


def _sweeps(sweeps: Sequence[WeightSweep]) -> Figure:
    pairs = sorted(grouped(sweeps, lambda sweep: (sweep.first, sweep.second)), key=lambda own: min(own[0].eers))
    figure, panels = _panels(len(SCALINGS), 2)
    lines = {}
    for number, own in enumerate(pairs[:_MOST_SWEEPS]):
        for sweep in own:
            axes = panels[SCALINGS.index(sweep.scaling)]
            lines[f"{sweep.first} + {sweep.second}"] = axes.plot(WEIGHTS, sweep.eers, ".-", color=f"C{number}")[0]
            axes.set(title=f"{sweep.group}, {sweep.scaling} scores", xlabel="a", ylabel="EER (%)")
    _legend(figure, lines)
    return figure


def _bars(results: Sequence[Result]) -> Figure:
    overall = sorted(
        (own[-1] for own in grouped(results, lambda result: result.model)), key=lambda result: result.rates["eer"]
    )
    fusions = [result.model for result in overall if result.kind == "fusion"][:_MOST_BARS]
    shown = [result for result in overall if result.kind == "model" or result.model in fusions][::-1]
    longest = max(len(result.model) for result in shown)
    figure = Figure(figsize=(5 + 0.07 * longest, 1 + 0.24 * len(shown)), layout="constrained")
    axes = figure.add_subplot(xlabel=f"EER (%), {shown[0].subset}")
    colours = ["C0" if result.kind == "model" else "C1" for result in shown]
    bars = axes.barh(range(len(shown)), [result.rates["eer"] for result in shown], color=colours)
    axes.set_yticks(range(len(shown)), [result.model for result in shown])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    return figure
