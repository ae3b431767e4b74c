"""Evaluating verification: how well each model tells the genuine pairs of a protocol from its impostor pairs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ocularshards.base.files import publishing
from ocularshards.base.progress import Progress
from ocularshards.base.threads import map_ahead
from ocularshards.errors import OcularshardsError, needs
from ocularshards.evaluation import protocols
from ocularshards.evaluation.analysis import BEST_PAIRED, MOST_MODELS, Analysis
from ocularshards.evaluation.calibration import Scored, measure_thresholds
from ocularshards.evaluation.candidates import Candidate, Experiment, data_notes, fold_siblings, seed_families
from ocularshards.evaluation.degradation import degraded
from ocularshards.evaluation.groups import Grouping
from ocularshards.evaluation.results import (
    MODEL_NAME,
    Findings,
    Note,
    Severity,
    paired_differences,
    places,
    seed_means,
    sweep_means,
    with_fold_means,
)
from ocularshards.evaluation.statistics import Bootstrap
from ocularshards.evaluation.trials import (
    METRICS,
    Metric,
    Trials,
    as_reported,
    metrics_for,
    places_in,
    rows_needed,
    scorable,
    score_trials,
)
from ocularshards.inference.descriptors import Floats
from ocularshards.inference.provenance import has_other_spacing
from ocularshards.models.card import is_onnx
from ocularshards.options import Device, EvaluateOptions
from ocularshards.shards.shardset import ShardSet


def evaluate_verification(experiment: Experiment, staging: Path) -> Findings:
    """Measure and fuse the models on the protocol's pairs. Their scores are written into `staging`."""
    candidates, shards, options = experiment.candidates, experiment.shards, experiment.options
    protocol = protocols.choose(shards, options)
    grouping = None if options.by is None else Grouping(shards, options)
    wanted = [part for part in protocol.trials if any(candidate.takes(part) for candidate in candidates)]
    lists = [scorable(part, experiment.available, shards) for part in wanted]
    notes = [*data_notes(shards, lists), *map(Note, [*protocol.notes, *(grouping.notes if grouping else [])])]
    findings = Findings(protocol=protocol.name, grouped_by=options.by or "", notes=notes)
    saved = [ScoreStore(staging, trials) for trials in lists]
    scoring_on = _scoring_device(candidates, options.device)
    for number in range(len(candidates)):
        _score(experiment, number, saved, scoring_on, findings)

    def prepare(each: ScoreStore) -> Bootstrap:
        each.write_pairs(shards)
        return Bootstrap(each.trials, shards.labels, options.resamples, options.seed)

    with Progress("Measuring", len(saved), "lists") as progress:
        for each, bootstrap in zip(saved, map_ahead(prepare, saved, 2), strict=True):
            _analyse(each, candidates, bootstrap, grouping, findings)
            progress.advance(1)
    if options.fusion and len(candidates) > 1:
        notes += _fuse([each for each in saved if each.trials.headline], candidates, shards, findings, options)
    results = with_fold_means(findings.results, fold_siblings(candidates))
    findings.results = [*results, *seed_means(results, seed_families(candidates))]
    findings.sweeps, findings.differences = sweep_means(findings.sweeps), list(paired_differences(results))
    return findings


def _scoring_device(candidates: Sequence[Candidate], device: Device) -> str:
    """Choose a GPU only where torch is loaded anyway, or it is asked for. The import takes longer than it saves."""
    if device != "cuda" and all(each.card is None or is_onnx(each.path) for each in candidates):
        return "cpu"
    with needs("eval"):
        from ocularshards.hardware.torch import choose_device
    return str(choose_device(device))


def _score(
    experiment: Experiment,
    number: int,
    saved: Sequence[ScoreStore],
    scoring_on: str,
    findings: Findings,
) -> None:
    """Save a candidate's scores, and add its notes, its thresholds and its rates on spoilt crops to the findings."""
    candidate, shards, options = experiment.candidates[number], experiment.shards, experiment.options
    mine = [each for each in saved if candidate.takes(each.trials)]
    if not mine:
        raise OcularshardsError(f"{shards.name} has no pairs for the fold that {candidate.name} was trained on.")
    needed = rows_needed([each.trials for each in mine], len(shards))
    warnings, is_unseen, mirrored = candidate.warnings(shards, needed)
    rows, descriptors = candidate.descriptors(
        shards, needed, experiment.out / "descriptors", options.device, mirrored=mirrored
    )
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
        if each is calibrating:
            model = partial(candidate.model, shards, options.device)
            own = np.isin(rows, rows_needed([each.trials], len(shards)))
            part = descriptors if own.all() else descriptors[own]
            scored = Scored(model, shards, mirrored, each.trials, rows[own], part, scores["cosine"])
    if candidate.card and not has_other_spacing(candidate.card, shards):
        # This travels with an export, so it names no person.
        said = [] if is_unseen else ["Some of those people or photos were in the model's training set."]
        said += [note.about(candidate.name) for note in warnings if note.severity != Severity.INVALID]
        where = " ".join([f"{scored.trials.counts[1]:,} impostor pairs of {shards.manifest.people}.", *said])
        thresholds = measure_thresholds(candidate, scored, where, unseen=is_unseen, regardless=options.calibrate)
        findings.thresholds |= {candidate.name: thresholds} if thresholds else {}
    if options.degrade and candidate.file:
        warnings.append(Note(f"{MODEL_NAME} is a file of descriptors, so its crops cannot be degraded."))
    elif options.degrade:
        bootstrap = Bootstrap(scored.trials, shards.labels, options.resamples, options.seed)
        findings.degraded += degraded(candidate.name, scored, options.degrade, bootstrap)
    if "chi2" not in metrics:
        warnings.append(Note(f"{MODEL_NAME} has signed descriptors, on which χ² means nothing."))
    findings.own_notes[candidate.name] = warnings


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
    """Fuse the models once all are measured, so that each list pairs the same best ones.

    Return a note on any left out.
    """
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
    if most <= MOST_MODELS:
        return []
    fused = f"the pairs among the best {BEST_PAIRED}, and all of them together"
    return [Note(f"Of over {MOST_MODELS} models, only {fused}, are fused.")]


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]


@dataclass(frozen=True, slots=True)
class ScoreStore:
    folder: Path
    trials: Trials

    def name(self, number: int, model: str) -> str:
        return f"scores/{slug(self.trials.name)}/{number + 1}-{slug(model)}.parquet"

    def write_pairs(self, shards: ShardSet) -> None:
        sources = shards.index("source")["source"].combine_chunks().dictionary_encode()
        columns = {"first": sources.take(self.trials.first[0]), "second": sources.take(self.trials.second[0])}
        self._write(
            f"scores/{slug(self.trials.name)}/pairs.parquet", pa.table(columns | {"genuine": self.trials.genuine})
        )

    def write(self, name: str, scores: dict[Metric, Floats]) -> None:
        self._write(name, pa.table({metric: as_reported(values, metric) for metric, values in scores.items()}))

    def read(self, name: str, metric: Metric) -> Floats | None:
        file = pq.ParquetFile(self.folder / name)
        return as_reported(np.asarray(file.read([metric])[0]), metric) if metric in file.schema.names else None

    def _write(self, name: str, table: pa.Table) -> None:
        with publishing(self.folder / name) as partial:
            pq.write_table(table, partial, use_dictionary=["first", "second"], write_statistics=False)
