"""Evaluating verification: how well each model tells the genuine pairs of a protocol from its impostor pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ocularshards.background import map_ahead
from ocularshards.errors import OcularshardsError, needs
from ocularshards.evaluation import fusion, protocols
from ocularshards.evaluation.analysis import Analysis
from ocularshards.evaluation.bootstrap import Bootstrap
from ocularshards.evaluation.calibration import measure_thresholds, save_thresholds
from ocularshards.evaluation.candidates import Candidate, fold_siblings, seed_families
from ocularshards.evaluation.groups import Grouping
from ocularshards.evaluation.notes import MODEL_NAME, Note, Severity
from ocularshards.evaluation.output import Evaluation, data_notes, write_results
from ocularshards.evaluation.ranking import places
from ocularshards.evaluation.report.rate_tables import group_table, make_tables
from ocularshards.evaluation.report.tables import Table
from ocularshards.evaluation.results import Findings, paired_differences, seed_means, sweep_means, with_fold_means
from ocularshards.evaluation.score_store import ScoreStore, replacing_report
from ocularshards.evaluation.trials import Trials, places_in, rows_needed, scorable, score_trials
from ocularshards.files import publish
from ocularshards.inference.compatibility import has_other_spacing
from ocularshards.inference.similarity import METRICS, Metric, metrics_for
from ocularshards.inference.thresholds import Thresholds
from ocularshards.inference.vectors import Floats
from ocularshards.models.files import is_onnx
from ocularshards.options import Device, EvaluateOptions
from ocularshards.progress import Progress, log
from ocularshards.records import encode
from ocularshards.shards.shardset import ShardSet


def evaluate_verification(
    candidates: Sequence[Candidate],
    shards: ShardSet,
    available: NDArray[np.bool_],
    out: Path,
    options: EvaluateOptions,
) -> Evaluation:
    protocol = protocols.choose(shards, options)
    grouping = None if options.by is None else Grouping(shards, options)
    wanted = [part for part in protocol.trials if any(candidate.takes(part) for candidate in candidates)]
    lists = [scorable(part, available, shards) for part in wanted]
    notes, findings = [*data_notes(shards, lists), *map(Note, protocol.notes)], Findings(grouped_by=options.by or "")
    notes += map(Note, grouping.notes if grouping else [])
    scoring_on = _scoring_device(candidates, options.device)
    with replacing_report(out) as staging:
        saved = [ScoreStore(staging, trials) for trials in lists]
        scored = [
            _score(candidate, number, saved, shards, out / "descriptors", options.device, scoring_on)
            for number, candidate in enumerate(candidates)
        ]

        def prepare(each: ScoreStore) -> Bootstrap:
            each.write_pairs(shards)
            return Bootstrap(each.trials, shards.labels, options.resamples, options.seed)

        with Progress("Measuring", len(saved), "lists") as progress:
            for each, bootstrap in zip(saved, map_ahead(prepare, saved, 2), strict=True):
                _analyse(each, candidates, bootstrap, grouping, findings)
                progress.advance(1)
        warnings = {candidate.name: each.warnings for candidate, each in zip(candidates, scored, strict=True)}
        if options.fusion and len(candidates) > 1:
            notes += _fuse([each for each in saved if each.trials.headline], candidates, shards, findings, options)
        rows, tables = _summarise(staging, protocol.name, shards, candidates, findings, options)
        evaluation = write_results(
            staging, protocol.name, shards, candidates, rows, tables, findings, notes, warnings, options
        )
    for candidate, (_, thresholds) in zip(candidates, scored, strict=True):
        if candidate.card and has_other_spacing(candidate.card, shards):
            log.info("%s gets no thresholds from these crops: `compare` cuts them at its own spacing.", candidate.name)
        elif thresholds and options.calibrate is not False:
            save_thresholds(candidate.path, thresholds, regardless=bool(options.calibrate))
        elif candidate.card and options.calibrate:
            log.warning("These pairs are too few to measure a threshold for %s.", candidate.name)
    return evaluation


def _scoring_device(candidates: Sequence[Candidate], device: Device) -> str:
    """Importing torch takes longer than a GPU would save, so it scores only where it is loaded anyway, or asked for."""
    if device != "cuda" and all(each.card is None or is_onnx(each.path) for each in candidates):
        return "cpu"
    with needs("eval"):
        from ocularshards.devices import choose_device
    return str(choose_device(device))


def _summarise(
    out: Path,
    protocol: str,
    shards: ShardSet,
    candidates: Sequence[Candidate],
    findings: Findings,
    options: EvaluateOptions,
) -> tuple[list[dict[str, Any]], list[Table]]:
    """Add the means over folds and seeds, and write the comparisons. Returns results.json's rows, and the tables."""
    results = with_fold_means(findings.results, fold_siblings(candidates))
    findings.results = [*results, *seed_means(results, seed_families(candidates))]
    findings.sweeps = sweep_means(findings.sweeps)
    paired = list(paired_differences(results))
    comparisons = {"differences": paired, "weights": fusion.WEIGHTS, "sweeps": findings.sweeps}
    publish(out / "comparisons.json", encode(comparisons))
    synthetic = shards.manifest.synthetic or any(each.card and each.card.is_synthetic for each in candidates)
    tables = make_tables(findings.results, paired, None if synthetic else protocol)
    if options.by is not None:
        tables.insert(1, group_table(options.by, findings.groups, places(findings)))
    return [*(result.as_row() for result in findings.results), *map(asdict, findings.groups)], tables


class _Scored(NamedTuple):
    # What a candidate's results must be read with.
    warnings: list[Note]
    thresholds: Thresholds | None


def _score(
    candidate: Candidate,
    number: int,
    saved: Sequence[ScoreStore],
    shards: ShardSet,
    cache: Path,
    device: Device,
    scoring_on: str,
) -> _Scored:
    """Save a candidate's scores."""
    mine = [each for each in saved if candidate.takes(each.trials)]
    if not mine:
        raise OcularshardsError(f"{shards.name} has no pairs for the fold that {candidate.name} was trained on.")
    needed = rows_needed([each.trials for each in mine], len(shards))
    warnings, is_unseen, mirrored = candidate.warnings(shards, needed)
    thresholds = None
    rows, descriptors = candidate.descriptors(shards, needed, cache, device, mirrored=mirrored)
    metrics = metrics_for(descriptors)
    # `compare` averages both eyes, so its thresholds come from a list that does.
    calibrating = max(reversed(mine), key=lambda each: len(each.trials.first))
    computed: tuple[Trials, dict[Metric, Floats]] | None = None
    for each in sorted(mine, key=lambda each: each.trials.fold or 0):
        if computed and (known := places_in(each.trials, computed[0])) is not None:
            scores = {metric: values[known] for metric, values in computed[1].items()}
        else:
            scores = score_trials(each.trials, rows, descriptors, metrics, scoring_on)
            computed = each.trials, scores
        each.write(each.name(number, candidate.name), scores)
        if each is calibrating and candidate.card:
            # This travels with an export, so it names no person.
            said = [] if is_unseen else ["Some of those people or photos were in the model's training set."]
            said += [note.about(candidate.name) for note in warnings if note.severity != Severity.INVALID]
            where = " ".join([f"{each.trials.counts[1]:,} impostor pairs of {shards.manifest.people}.", *said])
            thresholds = measure_thresholds(
                candidate.path,
                scores["cosine"],
                each.trials.genuine,
                where,
                unseen=is_unseen,
                cosines=len(each.trials.first),
            )
    if "chi2" not in metrics:
        warnings.append(Note(f"{MODEL_NAME} has signed descriptors, on which χ² means nothing."))
    return _Scored(warnings, thresholds)


def _score_files(saved: ScoreStore, candidates: Sequence[Candidate]) -> dict[str, str]:
    return {
        candidate.name: saved.name(number, candidate.name)
        for number, candidate in enumerate(candidates)
        if candidate.takes(saved.trials)
    }


def _read_scores(saved: ScoreStore, files: dict[str, str], metric: Metric) -> Iterator[tuple[str, Floats]]:
    for name, file in files.items():
        if (values := saved.read(file, metric)) is not None:
            yield name, values


def _analyse(
    saved: ScoreStore,
    candidates: Sequence[Candidate],
    bootstrap: Bootstrap,
    grouping: Grouping | None,
    findings: Findings,
) -> None:
    files = _score_files(saved, candidates)
    for metric in METRICS:
        analysis = Analysis(saved.trials, metric, bootstrap, findings)
        for name, values in _read_scores(saved, files, metric):
            analysis.add_model(name, values, files[name])
            if grouping and saved.trials.headline:
                findings.groups += grouping.results(name, saved.trials, metric, values)


def _fuse(
    saved: Sequence[ScoreStore],
    candidates: Sequence[Candidate],
    shards: ShardSet,
    findings: Findings,
    options: EvaluateOptions,
) -> list[Note]:
    """After all models are measured, so that every list pairs the same best ones. Returns a note if it left any out."""
    ranking = places(Findings(with_fold_means(findings.results, fold_siblings(candidates))))
    most = 0
    with Progress("Fusing", len(saved), "lists") as progress:
        for each in saved:
            bootstrap = Bootstrap(each.trials, shards.labels, options.resamples, options.seed)
            for metric in METRICS:
                scores = dict(_read_scores(each, _score_files(each, candidates), metric))
                most = max(most, len(scores))
                if len(scores) > 1:
                    Analysis(each.trials, metric, bootstrap, findings).add_fusions(scores, ranking)
            progress.advance(1)
    if most <= fusion.MOST_MODELS:
        return []
    fused = f"the pairs among the best {fusion.BEST_PAIRED}, and all of them together"
    return [Note(f"Of over {fusion.MOST_MODELS} models, only {fused}, are fused.")]
