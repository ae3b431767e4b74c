"""The figures of a report, with their files' names, titles and captions. Models come best first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy
from numpy.typing import ArrayLike, NDArray

from ocularshards.evaluation.analysis import SCALINGS, WEIGHTS
from ocularshards.evaluation.results import (
    REFUSED_SHARES,
    Curves,
    Degraded,
    Findings,
    Identification,
    Result,
    WeightSweep,
    grouped,
    places,
    ranked,
    ranked_searches,
)
from ocularshards.evaluation.statistics import FMRS, fnmr_name
from ocularshards.evaluation.trials import METRICS, Metric
from ocularshards.report.formats import METRIC_NAMES
from ocularshards.report.layout import NAMED, Dot, Legend, Sheet, dots, look
from ocularshards.report.opening import Origin

_MOST_ROWS, _MOST_FUSIONS, _MODELS_BY_GROUP = 40, 6, 3
_BARS = "Bars are 95% intervals."


@dataclass(frozen=True, slots=True)
class Plot:
    name: str
    caption: str
    figure: Figure
    # Whether the page has it near its top.
    leads: bool = False


def plots(findings: Findings, origins: Mapping[str, Origin], data: str) -> Iterator[Plot]:
    """Yield the figures. Every title has `data`, so that a figure by itself says whether its faces are synthetic."""
    order = places(findings)
    if findings.identifications:
        yield from _of_searches(findings, data)
    else:
        yield from _of_pairs(findings, order, data)
    if findings.groups:
        yield from _of_groups(findings, order, data)
    if findings.degraded:
        caption = "The EER by cosine among the photos that are left, when those of the lowest quality are refused."
        models = grouped(sorted(findings.degraded, key=lambda each: order[each.model]), lambda each: each.model)
        yield Plot("refusal", caption, refusal(f"Error against refusal on {data}", models[:NAMED]), leads=True)
    histories = {model: origin.history for model, origin in origins.items() if origin.history}
    if len(histories) > 1 and any("loss" in rows[0] for rows in histories.values()):
        caption = "From each run's metrics.jsonl. Losses compare only under one head, margin and objective."
        figure = training(f"Training of the models tested on {data}", histories, order)
        yield Plot("training", caption, figure, leads=True)
    for metric in METRICS:
        yield from _of_scores([each for each in findings.curves if each.result.metric == metric], order, data)
    for metric in METRICS:
        yield from _of_fusions(findings, metric, data)


def _on(data: str, subset: str) -> str:
    return data if subset == "all" else f"{data}, {subset}"


def _ranking(title: str, axis: str, points: Sequence[Dot]) -> Iterator[Plot]:
    if len(points) > 1:
        shown = f"The best {_MOST_ROWS} models" if len(points) > _MOST_ROWS else "The models"
        yield Plot("ranking", f"{shown}, best first. {_BARS}", dots(title, axis, points[:_MOST_ROWS]), leads=True)


def _of_searches(findings: Findings, data: str) -> Iterator[Plot]:
    ranking = ranked_searches(findings.identifications)
    yield Plot("cmc", f"CMC curves by cosine. {_BARS}", cmc(f"CMC on {data}", ranking), leads=True)
    points = [Dot(each.model, each.rates["rank1"], each.intervals.get("rank1")) for each in ranking]
    yield from _ranking(f"Identification on {data}", "Rank-1 rate (%)", points)


def _eer(result: Result, series: str = "") -> Dot:
    return Dot(result.label, result.rates["eer"], result.interval("eer"), series)


def _of_pairs(findings: Findings, order: Mapping[str, int], data: str) -> Iterator[Plot]:
    for own in grouped(findings.curves, lambda each: each.result.metric):
        metric = own[0].result.metric
        by, leads = f"by {METRIC_NAMES[metric]}", metric == "cosine"
        marks = "Markers are at the EER, and bars are 95% intervals at fixed FMRs."
        figure = det(f"DET on {data}, {by}", own, order)
        yield Plot(f"det-{metric}", f"DET curves {by}, on normal-deviate axes. {marks}", figure, leads)
        figure = roc(f"ROC on {data}, {by}", own, order)
        yield Plot(f"roc-{metric}", f"ROC curves {by}. {marks}", figure, leads)
    ranking = ranked(findings.results)
    subset = ranking[0].subset
    points = [_eer(each) for each in ranking if each.subset == subset]
    yield from _ranking(f"EER on {_on(data, subset)}, by cosine", "Equal error rate (%)", points)


def _of_groups(findings: Findings, order: Mapping[str, int], data: str) -> Iterator[Plot]:
    """Yield the groups' figure, on the last list that the best model has, which is the pooled one."""
    measured = [each for each in findings.groups if each.metric == "cosine" and each.eer is not None]
    measured.sort(key=lambda each: order[each.model])
    if not measured:
        return
    subset = [each.subset for each in measured if each.model == measured[0].model][-1]
    models = grouped((each for each in measured if each.subset == subset), lambda each: each.model)
    points = [
        Dot(each.group, each.eer or 0, each.eer_interval, each.model)
        for own in models[:_MODELS_BY_GROUP]
        for each in own[:_MOST_ROWS]
    ]
    whose = f" of {models[0][0].model}" if len(models) == 1 else ""
    title = f"EER{whose} by {findings.grouped_by} on {_on(data, subset)}"
    caption = f"By cosine, for up to {_MOST_ROWS} groups and the best {_MODELS_BY_GROUP} models. {_BARS}"
    series = [own[0].model for own in models[:_MODELS_BY_GROUP]]
    yield Plot("groups", caption, dots(title, "Equal error rate (%)", points, series), leads=True)


def _of_scores(found: Sequence[Curves], order: Mapping[str, int], data: str) -> Iterator[Plot]:
    if not found:
        return
    last = found[-1].result
    shown = sorted(
        (each for each in found if each.result.subset == last.subset), key=lambda each: order[each.result.model]
    )
    which = f" of the best {NAMED} models" if len(shown) > NAMED else ""
    figure = distributions(f"Scores on {_on(data, last.subset)}", shown[:NAMED])
    yield Plot(f"scores-{last.metric}", f"Genuine and impostor scores{which}, by {METRIC_NAMES[last.metric]}.", figure)


def _of_fusions(findings: Findings, metric: Metric, data: str) -> Iterator[Plot]:
    sweeps = [sweep for sweep in findings.sweeps if sweep.metric == metric]
    if not sweeps:
        return
    group, by = sweeps[-1].group, f"by {METRIC_NAMES[metric]}"
    results = [each for each in findings.results if (each.metric, each.group) == (metric, group)]
    subset = [each.subset for each in results if each.kind == "fusion"][-1]
    results = sorted((each for each in results if each.subset == subset), key=lambda each: each.rates["eer"])
    points = [_eer(each, "fusion") for each in results if each.kind == "fusion"][:_MOST_FUSIONS]
    points += [_eer(each, "single model") for each in results if each.kind == "model"][:NAMED]
    points.sort(key=lambda dot: dot.value)
    figure = dots(f"Fusion on {_on(data, subset)}, {by}", "Equal error rate (%)", points, ("single model", "fusion"))
    yield Plot(f"fusion-{metric}", f"The best fusions with equal weights, and the best models, {by}. {_BARS}", figure)
    caption = (
        f"Fusion {by} as a·first + (1 − a)·second, for up to the {NAMED} best pairs. A weight that is picked on the "
        "test set flatters, so the tables use equal ones."
    )
    own = [sweep for sweep in sweeps if sweep.group == group]
    yield Plot(f"sweeps-{metric}", caption, weight_sweeps(f"Weighted fusion on {_on(data, group)}, {by}", own))


Scale = Callable[[ArrayLike], NDArray[np.float64]]
_PERCENTS = (0.01, 0.1, 1, 5, 20, 50, 80, 95)
_HISTORY = {
    "loss": ("Training loss", "Loss"),
    "accuracy": ("Training accuracy", "Accuracy (%)"),
    "val_loss": ("Validation loss", "Loss"),
    "eer": ("EER while training", "EER (%)"),
}
_HISTORY_POINTS = 40


def _legend(lines: Sequence[tuple[int, str, Line2D]]) -> Legend:
    """Return the legend of curves that are given by their place, label and line."""
    legend: Legend = {label: line for place, label, line in lines if place < NAMED}
    if rest := {place: line for place, _, line in lines if place >= NAMED}:
        legend[f"the other {len(rest)}" if len(rest) > 1 else "one more"] = next(iter(rest.values()))
    return legend


def _error_bars(axes: Axes, place: int, count: int, xs: ArrayLike, lows: ArrayLike, highs: ArrayLike) -> None:
    """Draw one model's bars. Those of `count` models stand a point or two apart, so that none hides another."""
    shift = 1.6 * (place - (min(count, NAMED) - 1) / 2)
    beside = offset_copy(axes.transData, axes.get_figure(), x=shift, units="points")  # type: ignore[arg-type]
    ys = np.column_stack([lows, highs, np.full(np.shape(xs), np.nan)]).ravel()
    style = {"color": look(place)["color"], "linewidth": 0.6, "marker": "_", "markersize": 2, "markeredgewidth": 0.6}
    axes.add_artist(Line2D(np.repeat(xs, 3), ys, transform=beside, **style))


def _deviates(rates: ArrayLike) -> NDArray[np.float64]:
    return np.array([NormalDist().inv_cdf(rate) for rate in np.clip(rates, 1e-7, 1 - 1e-7)])


def _logarithms(rates: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(np.log10(np.clip(rates, 1e-9, 1)), np.float64)


def _match_percents(fnmrs: ArrayLike) -> NDArray[np.float64]:
    return 100 * (1 - np.asarray(fnmrs, np.float64))


def _trade_offs(title: str, curves: Sequence[Curves], places: Mapping[str, int], x: Scale, y: Scale) -> Sheet:
    """Draw a panel for each list, with a marker at the EER, and the intervals of the FNMR at fixed FMRs as bars."""
    lists = grouped(curves, lambda each: each.result.subset)
    subsets = [own[0].result.subset for own in lists]
    sheet = Sheet(title, [""] if subsets == ["all"] else subsets, 1.7 if len(lists) == 3 else 2.2)
    for axes, own in zip(sheet.panels, lists, strict=True):
        lines = []
        for each in sorted(own, key=lambda each: places[each.result.model]):
            result, place = each.result, places[each.result.model]
            eer = result.rates["eer"] / 100
            at = int(np.argmax(each.fmr >= each.fnmr))
            fmr, fnmr = np.insert(each.fmr, at, eer), np.insert(each.fnmr, at, eer)
            (line,) = axes.plot(x(fmr), y(fnmr), markevery=[at], **look(place))
            lines.append((place, f"{result.model} (EER {100 * eer:.2f}%)", line))
            intervals = {fmr: interval for fmr in FMRS if (interval := result.interval(fnmr_name(fmr)))}
            if intervals and place < NAMED:
                lows, highs = np.transpose(list(intervals.values())) / 100
                _error_bars(axes, place, len(own), x(list(intervals)), y(lows), y(highs))
        axes.set_xlabel("False match rate (%)")
        axes.grid()
        sheet.legend(_legend(lines), axes)
    return sheet


def _least_fmr(curves: Sequence[Curves]) -> float:
    """Return the power of ten, in percent, at which the axis starts. Below it there is hardly a false match."""
    impostors = max(each.result.counts[1] for each in curves)
    return float(np.clip(10 ** np.ceil(np.log10(100 / impostors)), 0.01, 1))


def det(title: str, curves: Sequence[Curves], places: Mapping[str, int]) -> Figure:
    sheet = _trade_offs(title, curves, places, _deviates, _deviates)
    least = _least_fmr(curves)
    lowest_eer = min(each.result.rates["eer"] for each in curves)
    highest_eer = max(each.result.rates["eer"] for each in curves)
    x_percents = [each for each in _PERCENTS if least <= each * 1.01 and each <= (50 if highest_eer < 40 else 80)]
    y_percents = [each for each in _PERCENTS if each >= (1 if lowest_eer > 3 else 0.1 if lowest_eer > 0.3 else 0.01)]
    y_percents = [each for each in y_percents if each <= (50 if highest_eer < 3 else 95)]
    xs, ys = (_deviates(np.array(percents) / 100) for percents in (x_percents, y_percents))
    for axes in sheet.panels:
        axes.plot([-6, 6], [-6, 6], color="0.6", linewidth=0.5, zorder=1.5)
        axes.set_xticks(xs, [f"{percent:g}" for percent in x_percents])
        axes.set_yticks(ys, [f"{percent:g}" for percent in y_percents])
        axes.set(xlim=(xs[0] - 0.15, xs[-1]), ylim=(ys[0], ys[-1] + 0.15), ylabel="False non-match rate (%)")
    return sheet.finish()


def roc(title: str, curves: Sequence[Curves], places: Mapping[str, int]) -> Figure:
    sheet = _trade_offs(title, curves, places, _logarithms, _match_percents)
    least = _least_fmr(curves)
    percents = [each for each in (0.01, 0.1, 1, 10, 100) if least <= each * 1.01]
    xs = _logarithms(np.array(percents) / 100)
    lowest = min(100 * (1 - np.interp(least / 100, each.fmr, each.fnmr)) for each in curves)
    span = min(100, max(1, 1.15 * (100 - lowest)))
    for axes in sheet.panels:
        axes.set_xticks(xs, [f"{percent:g}" for percent in percents])
        axes.set(xlim=(xs[0] - 0.15, 0), ylim=(100 - span, 100 + span / 50), ylabel="True match rate (%)")
    return sheet.finish()


def cmc(title: str, results: Sequence[Identification]) -> Figure:
    sheet, lines = Sheet(title, [""], 2.2), []
    (axes,) = sheet.panels
    ranks = np.arange(1, len(results[0].cmc) + 1)
    marked = ranks[(ranks == 1) | (ranks % 5 == 0) | (len(ranks) < 8)]
    for place, each in enumerate(results):
        (line,) = axes.plot(ranks, each.cmc, markevery=(marked - 1).tolist(), **look(place))
        lines.append((place, f"{each.model} (rank 1: {each.cmc[0]:.2f}%)", line))
        if each.cmc_interval and place < NAMED:
            lows, highs = np.array(each.cmc_interval)[marked - 1].T
            _error_bars(axes, place, len(results), marked, lows, highs)
            axes.update_datalim([(1, lows.min()), (1, highs.max())])
    axes.set(xlabel="Rank", ylabel="Identification rate (%)", xticks=marked)
    axes.grid()
    sheet.legend(_legend(lines))
    return sheet.finish()


def refusal(title: str, models: Sequence[Sequence[Degraded]]) -> Figure:
    sheet, legend = Sheet(title, [own[0].model for own in models], 1.8), Legend()
    for axes, own in zip(sheet.panels, models, strict=True):
        for place, each in enumerate(own):
            shares = 100 * REFUSED_SHARES[: len(each.eers_by_refusal)]
            (legend[each.degradation],) = axes.plot(shares, each.eers_by_refusal, **look(place))
        axes.set(xlabel="Photos refused (%)", ylabel="Equal error rate (%)", ylim=(0, None))
        axes.grid()
    sheet.legend(legend)
    return sheet.finish()


def distributions(title: str, curves: Sequence[Curves]) -> Figure:
    sheet = Sheet(title, [each.result.model for each in curves], 1.2)
    for axes, each in zip(sheet.panels, curves, strict=True):
        genuine, impostor = (100 * shares for shares in each.densities)
        areas: Legend = {
            "impostor pairs": axes.stairs(impostor, each.edges, fill=True, color="0.78"),
            "genuine pairs": axes.stairs(genuine, each.edges, color=look(0)["color"], linewidth=1.1),
        }
        name = "Cosine similarity" if each.result.metric == "cosine" else f"{METRIC_NAMES[each.result.metric]} distance"
        axes.set(xlabel=name, ylabel="Pairs (%)")
        axes.locator_params(nbins=4)
    sheet.legend(areas)
    return sheet.finish()


def weight_sweeps(title: str, sweeps: Sequence[WeightSweep]) -> Figure:
    """Draw the EER at each weight, for the best pairs."""
    pairs = sorted(grouped(sweeps, lambda sweep: (sweep.first, sweep.second)), key=lambda own: min(own[0].eers))
    sheet, legend = Sheet(title, [f"{scaling} scores" for scaling in SCALINGS], 1.6), Legend()
    for place, own in enumerate(pairs[:NAMED]):
        for sweep in own:
            axes = sheet.panels[SCALINGS.index(sweep.scaling)]
            legend[f"{sweep.first} + {sweep.second}"] = axes.plot(WEIGHTS, sweep.eers, **look(place))[0]
    for axes in sheet.panels:
        axes.set(xlabel="Weight of the first model", ylabel="EER (%)")
        axes.locator_params(nbins=5)
        axes.grid()
    sheet.legend(legend)
    return sheet.finish()


def training(title: str, histories: Mapping[str, Sequence[Mapping[str, float]]], places: Mapping[str, int]) -> Figure:
    """Draw a panel for each thing that some run has logged. Neighbouring rows are averaged."""
    keys = [key for key in _HISTORY if any(key in row for rows in histories.values() for row in rows)]
    sheet, lines = Sheet(title, [_HISTORY[key][0] for key in keys], 1.6), {}
    for axes, key in zip(sheet.panels, keys, strict=True):
        for model, rows in histories.items():
            if points := [(row["epoch"], row[key]) for row in rows if key in row]:
                parts = np.array_split(np.array(points), min(len(points), _HISTORY_POINTS))
                epochs, values = np.transpose([part.mean(axis=0) for part in parts])
                place, every = places[model], -(-len(parts) // 5)
                (lines[model],) = axes.plot(epochs, values, markevery=(place % every, every), **look(place))
        axes.set(xlabel="Epoch", ylabel=_HISTORY[key][1])
        axes.locator_params(nbins=5)
        axes.grid()
    alike = grouped(sorted(lines, key=places.__getitem__), places.__getitem__)
    sheet.legend(_legend([(places[own[0]], ", ".join(own), lines[own[0]]) for own in alike]))
    return sheet.finish()
