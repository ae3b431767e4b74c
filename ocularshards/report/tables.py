"""The tables of error rates."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ocularshards.evaluation.groups import GroupResult
from ocularshards.evaluation.protocols.ufpr import AS_LISTED
from ocularshards.evaluation.results import (
    Degraded,
    Difference,
    Findings,
    Identification,
    Result,
    grouped,
    paired_interval,
    places,
    ranked,
    ranked_searches,
    without_averaged_folds,
)
from ocularshards.evaluation.statistics import FMRS, fnmr_name
from ocularshards.evaluation.trials import METRICS
from ocularshards.report.formats import METRIC_NAMES, Table, brackets, percent

# More models than this are a sweep, whose ranking is not to be buried under all pairs of them.
_FEW = 4
_BEST_FUSIONS, _BEST_FUSIONS_OF_SWEEP = 12, 5
_TERMINAL_ROWS = 24
_INTERVALS = "Brackets hold the 95% bootstrap interval over subjects."
_DEVIATIONS = "± is the standard deviation over folds or seeds."


def make_tables(results: Sequence[Result], paired: Sequence[Difference], real_protocol: str | None) -> list[Table]:
    """Return the report's tables, of which the first is the result.

    `real_protocol` is None where faces are synthetic, so that the paper's numbers are never beside theirs.
    """
    ranking, order = ranked(results), places(Findings(list(results)))
    in_order = sorted(results, key=lambda each: order.get(each.model, len(order)))
    overall = without_averaged_folds(in_order)
    models, seeds, fused = ([each for each in overall if each.kind == kind] for kind in ("model", "seeds", "fusion"))
    subsets, is_sweep = {each.subset for each in models}, len(ranking) > _FEW
    details = _details("Error rates (%)", models)

    tables = [_ranking(ranking, models)] if len(ranking) > 1 else [details]
    if means := [each for each in seeds if each.group == ranking[0].group]:
        tables.append(_seeds(means))
    if len(ranking) > 1 and len(subsets) > 1:
        tables += [replace(table, in_terminal=not is_sweep) for table in _eers("EER (%)", models)]
    if real_protocol and is_complete(real_protocol, results):
        tables += [replace(table, in_terminal=not is_sweep) for table in _papers(real_protocol)]
    if len(ranking) > 1:
        tables.append(replace(details, in_terminal=False))
    if seeds:
        tables.append(replace(_details("Error rates of the means over seeds (%)", seeds), in_terminal=False))
    averaged = {model for each in models for model in each.members}
    if folds := [each for each in in_order if isinstance(each.fold, int) and each.model in averaged]:
        tables.append(replace(_details("Error rates of each fold (%)", folds), in_terminal=False))
    if not is_sweep and (shown := [each for each in paired if each.subset in subsets]):
        tables.append(_differences(shown))
    if fused:
        tables += _fusions(fused, ranking[0].subset, is_sweep=is_sweep)
    return [*tables, _counts(results)]


def _number(result: Result, name: str, *, with_interval: bool = False) -> str:
    if name not in result.rates:
        return "-"
    deviation = f" ± {result.deviations[name]:.2f}" if name in result.deviations else ""
    interval = result.interval(name) if with_interval else None
    return f"{result.rates[name]:.2f}{deviation}" + (f" {brackets(interval)}" if interval else "")


def _legend(results: Sequence[Result], *, intervals: bool = True) -> str:
    parts = [_INTERVALS] if intervals and any(each.resampled for each in results) else []
    parts += [_DEVIATIONS] if any(each.deviations for each in results) else []
    return " ".join(parts)


def _fnmr_headings(results: Sequence[Result]) -> dict[str, str]:
    headings = {fnmr_name(fmr): f"FNMR at {100 * fmr:g}% FMR" for fmr in FMRS}
    return {name: heading for name, heading in headings.items() if any(name in each.rates for each in results)}


def _ranking(ranking: Sequence[Result], models: Sequence[Result]) -> Table:
    by_chi2 = {(each.model, each.subset): each.rates["eer"] for each in models if each.metric == "chi2"}
    # The FNMR at an FMR of 0.1%, or of 1% where the pairs are too few for that.
    others = dict(list(_fnmr_headings(ranking).items())[:2][-1:])
    others |= {"accuracy": "accuracy"} if any("accuracy" in each.rates for each in ranking) else {}
    rows = []
    for alike in grouped(ranking, lambda each: each.subset):
        for place, each in enumerate(alike):
            behind = percent(each.rates["eer"] - alike[0].rates["eer"], paired_interval(each, alike[0]), "+")
            row = [str(place + 1), each.model, each.subset, percent(each.rates["eer"], each.interval("eer"))]
            row += [behind if place else "-", *(percent(each.rates.get(name)) for name in others)]
            rows.append(row + ([percent(by_chi2.get((each.model, each.subset)))] if by_chi2 else []))
    header = ["#", "model", "subset", "EER", "behind the best", *others.values(), *(["EER by χ²"] if by_chi2 else [])]
    caption = ""
    if ranking[0].resampled:
        caption = f"{_INTERVALS} A model is clearly behind where the interval of that difference is above 0."
    return Table("Ranking by cosine (%)", header, rows, 3, caption, optional=len(header) - 5).without_constant("subset")


def _seeds(results: Sequence[Result]) -> Table:
    rows = [
        [", ".join(each.members), each.subset, METRIC_NAMES[each.metric], _number(each, "eer")]
        for each in sorted(results, key=lambda each: (METRICS.index(each.metric), each.rates["eer"]))
    ]
    caption = "These runs differ only in their seed. ± is the standard deviation over them."
    table = Table("Means over seeds (%)", ["model", "subset", "metric", "EER"], rows, 3, caption)
    return table.without_constant("subset", "metric")


def _eers(title: str, results: Sequence[Result]) -> Iterator[Table]:
    """Yield a table for each metric, with a column for each subset."""
    for alike in grouped(results, lambda each: each.metric):
        subsets = list(dict.fromkeys(each.subset for each in alike))
        rows = []
        for own in grouped(alike, lambda each: each.model):
            cells = {each.subset: _number(each, "eer") for each in own}
            rows.append([own[0].label, *(cells.get(subset, "-") for subset in subsets)])
        caption = _legend(alike, intervals=False)
        yield Table(f"{title} by {METRIC_NAMES[alike[0].metric]}", ["model", *subsets], rows, 1, caption)


def _details(title: str, results: Sequence[Result]) -> Table:
    others = {"auc": "AUC"} | _fnmr_headings(results)
    others |= {"accuracy": "accuracy"} if any("accuracy" in each.rates for each in results) else {}
    rows = [
        [each.model, each.subset, METRIC_NAMES[each.metric], _number(each, "eer", with_interval=True)]
        + [_number(each, name) for name in others]
        for own in grouped(results, lambda each: each.model)
        for each in own
    ]
    table = Table(title, ["model", "subset", "metric", "EER", *others.values()], rows, 3, _legend(results))
    is_one_models = len(rows) > 2 and len({each.model for each in results}) == 1
    return table.without_constant("model" if is_one_models else "metric", "subset")


def _fusions(results: Sequence[Result], subset: str, *, is_sweep: bool) -> Iterator[Table]:
    """Yield the tables of the best fusions on `subset`."""
    most = _BEST_FUSIONS_OF_SWEEP if is_sweep else _BEST_FUSIONS
    for alike in grouped(results, lambda each: each.metric):
        fusions = grouped(alike, lambda each: each.model)
        fusions.sort(key=lambda own: next((each.rates["eer"] for each in own if each.subset == subset), 100))
        caption = (
            "Weights are equal. Raw scores are added as in the paper; z-scored ones are first brought to one scale."
        )
        if len(fusions) > most:
            caption += f" These are the best {most} of {len(fusions):,} on this test set. results.json has them all."
        (table,) = _eers("EER (%) of fusions", [each for own in fusions[:most] for each in own])
        in_terminal = not is_sweep and alike[0].metric == "cosine"
        yield replace(table, caption=f"{caption} {table.caption}".strip(), in_terminal=in_terminal)


def _differences(paired: Sequence[Difference]) -> Table:
    rows = [
        [
            each.first,
            each.second,
            each.subset,
            METRIC_NAMES[each.metric],
            percent(each.eer_difference, each.interval, "+"),
        ]
        for each in paired
    ]
    caption = "Both models are scored on the same resampled subjects. A 95% interval that spans 0 shows no difference."
    header = ["model", "minus", "subset", "metric", "difference"]
    table = Table("Differences in EER (points)", header, rows, 4, caption, in_terminal=False)
    return table.without_constant("subset", "metric")


def _counts(results: Sequence[Result]) -> Table:
    lists = {result.subset: result for result in results if result.fold != "mean"}
    rows = [
        [subset, f"{result.subjects:,}", *(f"{count:,}" for count in (*result.counts, *result.expected))]
        for subset, result in lists.items()
    ]
    header = ["subset", "subjects", "genuine", "impostor", "protocol's genuine", "protocol's impostor"]
    return Table("Pairs", header, rows, in_terminal=False)


def _papers(protocol: str) -> Iterator[Table]:
    subsets = COLUMNS[protocol]
    for number, metric in enumerate(METRICS):
        own = slice(number * len(subsets), (number + 1) * len(subsets))
        rows = [[name, *map(percent, eers[own])] for name, eers in EERS[protocol].items() if any(eers[own])]
        yield Table(f"The paper's EER (%) by {METRIC_NAMES[metric]}", ["model", *subsets], rows, 1, CAPTION)


def group_table(column: str, results: Sequence[GroupResult], order: Mapping[str, int]) -> Table:
    rows = [
        [
            *(each.model, each.subset, METRIC_NAMES[each.metric], each.group),
            *(percent(each.eer, each.eer_interval), percent(each.fmr), percent(each.fnmr)),
            *(f"{each.genuine:,}", f"{each.impostor:,}"),
        ]
        for each in sorted(results, key=lambda each: order[each.model])
    ]
    caption = (
        "A pair is in a group where both of its sides are. FMR and FNMR are at one threshold for all groups: on all "
        "pairs it gives an FMR of 0.1%, or where those are too few, of 1% or the EER."
    )
    header = ["model", "subset", "metric", column, "EER", "FMR", "FNMR", "genuine", "impostor"]
    in_terminal = len(set(order.values())) <= _FEW or len(rows) <= _TERMINAL_ROWS
    table = Table("Error rates by group (%)", header, rows, 4, caption, in_terminal, optional=2)
    return table.without_constant("model", "subset", "metric")


def degradation_table(results: Sequence[Degraded], order: Mapping[str, int]) -> Table:
    rows = [
        [
            *(each.model, each.subset, each.degradation, percent(each.eer, each.eer_interval)),
            *map(percent, (each.fmr, each.fnmr, each.refused, each.fmr_after_refusal)),
        ]
        for each in sorted(results, key=lambda each: order[each.model])
    ]
    caption = (
        "By cosine, with both sides of each pair spoilt. FMR and FNMR are at the threshold that gives the clean pairs "
        "an FMR of 0.1%, or where those are too few, of 1% or the EER. The last two are the photos that `compare` "
        "would refuse, and the impostor pairs that it would still pass."
    )
    header = ["model", "subset", "crops", "EER", "FMR", "FNMR", "refused", "FMR then"]
    return Table("Error rates on degraded crops (%)", header, rows, 3, caption).without_constant("model", "subset")


def identification_table(results: Sequence[Identification]) -> Table:
    names = list(results[0].rates)
    headings = {
        "rank1": "rank 1",
        "rank5": "rank 5",
        "fnir_at_1e-1": "FNIR at 10% FPIR",
        "fnir_at_1e-2": "FNIR at 1% FPIR",
    }
    rows = [
        [str(place + 1), each.model, *(percent(each.rates[name], each.intervals.get(name)) for name in names)]
        for place, each in enumerate(ranked_searches(results))
    ]
    caption = "Brackets hold the 95% bootstrap interval over the probes' subjects." if results[0].intervals else ""
    return Table("Identification by cosine (%)", ["#", "model", *map(headings.__getitem__, names)], rows, 2, caption)


CAPTION = "Its ocular networks were trained on 1,907,572 crops of VGGFace2's 8,631 identities."
COLUMNS = {"pose": ("frontal", "three-quarter", "cross", "all"), "ufpr": (f"{AS_LISTED}, mean",)}
EERS: dict[str, dict[str, tuple[float | None, ...]]] = {
    "pose": {
        "SqueezeNet, scratch": (15.02, 15.87, 15.86, 15.79, 13.80, 15.31, 14.97, 14.96),
        "SqueezeNet, ImageNet (χ² as printed, the same as above)": (
            14.21,
            15.46,
            15.23,
            15.15,
            13.80,
            15.31,
            14.97,
            14.96,
        ),
        "SqueezeNet, face": (13.47, 15.62, 15.04, 14.95, 13.07, 15.67, 14.69, 14.80),
        "MobileNetV2, scratch": (10.59, 12.05, 11.80, 11.66, 10.66, 12.07, 11.76, 11.66),
        "MobileNetV2, ImageNet": (8.93, 10.85, 10.23, 10.13, 8.56, 10.35, 9.72, 9.70),
        "MobileNetV2, face": (9.74, 11.59, 11.02, 10.94, 9.77, 11.76, 11.09, 11.00),
        "ResNet50, scratch": (9.09, 10.10, 10.00, 9.85, 8.66, 9.71, 9.53, 9.41),
        "ResNet50, ImageNet": (9.80, 11.14, 10.79, 10.68, 8.75, 10.10, 9.68, 9.62),
        "ResNet50, face": (10.46, 12.05, 11.87, 11.66, 10.40, 12.02, 11.75, 11.56),
        "MobileNetV2 (ImageNet) + ResNet50 (scratch), a = 0.4": (None, None, None, None, 7.99, 9.27, 8.85, 8.83),
        "MobileNetV2 + ResNet50, ImageNet, a = 0.5": (None, None, None, None, 8.10, 9.63, 9.07, 9.04),
        # Whole faces, which the paper quotes from earlier work.
        "Whole face: SqueezeNet": (None, None, None, None, 6.39, 5.47, 6.09, None),
        "Whole face: ResNet50ft": (None, None, None, None, 4.14, 3.13, 3.68, None),
        "Whole face: SENet50ft": (None, None, None, None, 3.86, 2.87, 3.36, None),
        "Whole face: MobileNetV2": (3.69, 2.91, 3.33, None, None, None, None, None),
        "Whole face: ResNet50": (3.93, 3.01, 3.51, None, None, None, None, None),
        "Whole face: MobileNetV2 + ResNet50": (3.53, 2.70, 3.13, None, None, None, None, None),
    },
    "ufpr": {
        "SqueezeNet, scratch": (2.57, 2.47),
        "SqueezeNet, ImageNet": (2.13, 2.07),
        "SqueezeNet, face": (3.05, 2.80),
        "MobileNetV2, scratch": (1.98, 1.92),
        "MobileNetV2, ImageNet": (1.53, 1.49),
        "MobileNetV2, face": (1.98, 1.90),
        "ResNet50, scratch": (2.00, 1.90),
        "ResNet50, ImageNet": (1.47, 1.41),
        "ResNet50, face": (1.94, 1.85),
        "MobileNetV2 + ResNet50, ImageNet, a = 0.4": (None, 1.27),
    },
}
_COUNTS = {
    "pose": {"frontal": (16_560, 135_056), "three-quarter": (16_560, 135_056), "cross": (36_800, 135_056)},
    "ufpr": {f"{AS_LISTED}, fold {fold}": (78_540, 4_190_670) for fold in (1, 2, 3)},
}


def is_complete(protocol: str, results: Sequence[Result]) -> bool:
    """Return whether some model was scored on exactly the paper's pairs."""
    scored = {(result.model, result.subset): result.counts for result in results}
    return protocol in _COUNTS and any(
        all(scored.get((model, subset)) == counts for subset, counts in _COUNTS[protocol].items())
        for model, _ in scored
    )
