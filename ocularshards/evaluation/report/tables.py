"""The report's tables, as plain text that each format escapes in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass

from ocularshards.evaluation.groups import GroupResult
from ocularshards.evaluation.metrics import FMRS, fnmr_name
from ocularshards.evaluation.report import paper
from ocularshards.evaluation.results import Difference, Identification, Result, grouped
from ocularshards.inference.similarity import METRICS

METRIC_NAMES = {"cosine": "cosine", "chi2": "χ²"}
_BEST_FUSIONS = 12


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    # How many columns, from the left, hold names rather than numbers.
    labels: int = 1
    caption: str = ""
    in_terminal: bool = True


def make_tables(results: Sequence[Result], paired: Sequence[Difference], real_protocol: str | None) -> list[Table]:
    """`real_protocol` is None where faces are synthetic, so that the paper's numbers are never beside theirs."""
    # A single fold is shown only for a model that has no mean over folds.
    averaged = {result.model for result in results if result.fold == "mean"}
    overall = [result for result in results if not (isinstance(result.fold, int) and result.model in averaged)]
    single, fused = ([result for result in overall if (result.kind == "fusion") == wanted] for wanted in (False, True))
    subsets = {result.subset for result in single}
    tables = [_eers("EER (%)", single, "")] if len(subsets) > 1 else []
    if real_protocol and paper.is_complete(real_protocol, results):
        tables.append(_papers(real_protocol))
    tables.append(_details([result for result in results if result.kind != "fusion"], in_terminal=len(subsets) == 1))
    if fused:
        tables.append(_fusions(fused))
    if paired:
        tables.append(_differences([each for each in paired if each.subset in subsets]))
    return [*tables, _counts(results)]


def _number(result: Result, name: str, *, with_interval: bool = False) -> str:
    if name not in result.rates:
        return "-"
    deviation = f" ± {result.deviations[name]:.2f}" if name in result.deviations else ""
    interval = result.interval(name) if with_interval else None
    return f"{result.rates[name]:.2f}{deviation}" + (f" [{interval[0]:.2f}, {interval[1]:.2f}]" if interval else "")


def _eers(title: str, results: Sequence[Result], caption: str) -> Table:
    columns = [
        key
        for metric in METRICS
        for key in dict.fromkeys((result.metric, result.subset) for result in results)
        if key[0] == metric
    ]
    rows = []
    for own in grouped(results, lambda result: result.model):
        cells = {(result.metric, result.subset): _number(result, "eer") for result in own}
        rows.append([own[0].model, *(cells.get(column, "-") for column in columns)])
    return Table(
        title, ["model", *(f"{METRIC_NAMES[metric]} {subset}" for metric, subset in columns)], rows, 1, caption
    )


def _details(results: Sequence[Result], *, in_terminal: bool) -> Table:
    fmrs = [fmr for fmr in FMRS if any(fnmr_name(fmr) in result.rates for result in results)]
    accuracy = ["accuracy"] if any("accuracy" in result.rates for result in results) else []
    rows = [
        [
            *(result.model, result.subset, METRIC_NAMES[result.metric]),
            *(_number(result, "eer", with_interval=True), _number(result, "auc")),
            *(_number(result, fnmr_name(fmr)) for fmr in fmrs),
            *(_number(result, name) for name in accuracy),
        ]
        for own in grouped(results, lambda result: result.model)
        for result in own
    ]
    header = ["model", "subset", "metric", "EER", "AUC", *(f"FNMR at {100 * fmr:g}% FMR" for fmr in fmrs)]
    header += accuracy
    caption = "Brackets hold the 95% bootstrap interval over subjects."
    if any(result.deviations for result in results):
        caption += " ± is the standard deviation over folds or seeds."
    return Table("Error rates (%)", header, rows, 3, caption, in_terminal)


def _fusions(results: Sequence[Result]) -> Table:
    ranked = sorted(grouped(results, lambda result: result.model), key=lambda own: own[-1].rates["eer"])
    caption = "Raw scores are added as in the paper; z-scored ones are first brought to one scale."
    if len(ranked) > _BEST_FUSIONS:
        caption += (
            f" These are the best {_BEST_FUSIONS} of {len(ranked):,} on this test set. results.json has them all."
        )
    return _eers(
        "EER (%) of fusions with equal weights", [result for own in ranked[:_BEST_FUSIONS] for result in own], caption
    )


def _differences(paired: Sequence[Difference]) -> Table:
    rows = [
        [
            *(each.first, each.second, each.subset, METRIC_NAMES[each.metric], f"{each.eer_difference:+.2f}"),
            f"[{each.interval[0]:+.2f}, {each.interval[1]:+.2f}]" if each.interval else "-",
        ]
        for each in paired
    ]
    caption = "Both models are scored on the same resampled subjects. An interval that spans 0 shows no difference."
    header = ["model", "minus", "subset", "metric", "difference", "95% interval"]
    return Table("Differences in EER (points)", header, rows, 4, caption, in_terminal=len(rows) <= 8)


def _counts(results: Sequence[Result]) -> Table:
    lists = {result.subset: result for result in results if result.fold != "mean"}
    rows = [
        [subset, f"{result.subjects:,}", *(f"{count:,}" for count in (*result.counts, *result.expected))]
        for subset, result in lists.items()
    ]
    return Table(
        "Pairs", ["subset", "subjects", "genuine", "impostor", "protocol's genuine", "protocol's impostor"], rows
    )


def _papers(protocol: str) -> Table:
    header = [
        "model",
        *(f"{METRIC_NAMES[metric]} {subset}" for metric in METRICS for subset in paper.COLUMNS[protocol]),
    ]
    rows = [
        [name, *("-" if eer is None else f"{eer:.2f}" for eer in eers)] for name, eers in paper.EERS[protocol].items()
    ]
    return Table("The paper's EER (%)", header, rows, 1, paper.CAPTION)


def _with_interval(value: float | None, interval: Sequence[float] | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" + (f" [{interval[0]:.2f}, {interval[1]:.2f}]" if interval else "")


def group_table(column: str, results: Sequence[GroupResult]) -> Table:
    rows = [
        [
            *(each.model, each.subset, METRIC_NAMES[each.metric], each.group),
            *(_with_interval(each.eer, each.eer_interval), _with_interval(each.fmr), _with_interval(each.fnmr)),
            *(f"{each.genuine:,}", f"{each.impostor:,}"),
        ]
        for each in results
    ]
    caption = (
        "A pair is in a group where both of its sides are. FMR and FNMR are at one threshold for all groups: on all "
        "pairs it gives an FMR of 0.1%, or where those are too few, of 1% or the EER."
    )
    header = ["model", "subset", "metric", column, "EER", "FMR", "FNMR", "genuine", "impostor"]
    return Table("Error rates by group (%)", header, rows, 4, caption)


def identification_table(results: Sequence[Identification]) -> Table:
    names = list(results[0].rates)
    titles = {
        "rank1": "rank 1",
        "rank5": "rank 5",
        "fnir_at_1e-1": "FNIR at 10% FPIR",
        "fnir_at_1e-2": "FNIR at 1% FPIR",
    }
    rows = [
        [each.model, *(_with_interval(each.rates[name], each.intervals.get(name)) for name in names)]
        for each in results
    ]
    caption = (
        "By cosine, with {mated_probes:,} probes of enrolled people and {nonmated_probes:,} of others, against "
        "{gallery_faces:,} faces of {gallery_identities:,} identities. Brackets hold the 95% bootstrap interval over "
        "the probes' subjects."
    )
    return Table(
        "Identification (%)", ["model", *map(titles.__getitem__, names)], rows, 1, caption.format(**results[0].counts)
    )
