"""An evaluation from start to end."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ocularshards.devices import choose_device
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation import fusion, protocols
from ocularshards.evaluation.analysis import Analysis
from ocularshards.evaluation.bootstrap import Bootstrap
from ocularshards.evaluation.calibration import measure_thresholds
from ocularshards.evaluation.candidates import Candidate, fold_siblings, gather, seed_families
from ocularshards.evaluation.groups import Grouping
from ocularshards.evaluation.identification import identify
from ocularshards.evaluation.protocols import gallery
from ocularshards.evaluation.report import write_report
from ocularshards.evaluation.report.tables import Table, group_table, identification_table, make_tables
from ocularshards.evaluation.results import Findings, paired_differences, seed_means, sweep_means, with_fold_means
from ocularshards.evaluation.score_store import RESULTS, ScoreStore, replacing_report
from ocularshards.evaluation.trials import Trials, rows_needed, scorable, score_trials
from ocularshards.files import StrPath, publish
from ocularshards.inference.descriptors import rows_of
from ocularshards.inference.similarity import METRICS, Floats, metrics_for
from ocularshards.inference.thresholds import Thresholds, save_thresholds
from ocularshards.options import EvaluateOptions
from ocularshards.progress import Progress, log
from ocularshards.records import encode
from ocularshards.shards.shardset import ShardSet

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Evaluation:
    # The rows of results.json.
    results: list[dict[str, Any]]
    # What a reader of those must know.
    notes: list[str]
    tables: list[Table]


def evaluate(
    runs: StrPath | Sequence[StrPath], data: StrPath, out: StrPath, options: EvaluateOptions | None = None
) -> Evaluation:
    """Measure error rates on a set, and write the report.

    Args:
        runs: One or more of: a run's folder, a model file, an ONNX file, or a Parquet file of descriptors.
        data: The folder or URL of the set to test on.
        out: The report's folder.
        options: Those of `ocularshards evaluate`.
    """
    options, out = options or EvaluateOptions(), Path(out)
    shards = ShardSet(data, options.cache, options.cache_limit)
    device = choose_device(options.device)
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    candidates = gather(named, shards, trust_code=options.trust_code)
    faces = None if options.faces is None else Candidate("faces", Path(options.faces), None)
    available = _available([*candidates, *filter(None, [faces])], shards)
    has_gallery = options.gallery is not None or faces is not None
    if str(options.protocol).lower() == protocols.IDENTIFICATION or (has_gallery and not options.protocol):
        return _identify(candidates, faces, shards, available, out, options, device)
    if has_gallery:
        raise OcularshardsError(f"--gallery and --faces are for --protocol {protocols.IDENTIFICATION}.")
    return _verify(candidates, shards, available, out, options, device)


def _identify(
    candidates: Sequence[Candidate],
    faces: Candidate | None,
    shards: ShardSet,
    available: NDArray[np.bool_],
    out: Path,
    options: EvaluateOptions,
    device: torch.device,
) -> Evaluation:
    if options.by is not None:
        raise OcularshardsError("--by is for protocols of pairs.")
    searches, own_notes = gallery.searches(shards, options.gallery, available)
    enrolled = np.concatenate([each.gallery.ravel() for each in searches])
    probes = np.concatenate([each.probes.ravel() for each in searches])
    rows = np.sort(np.append(enrolled, probes))
    if faces is not None:
        own_notes.append(f"The gallery has the whole faces of {faces.path.name}, and only the probes are the model's.")
    notes, findings, warnings = [*_data_notes(shards, []), *own_notes], Findings(), {}
    with replacing_report(out) as staging:
        for candidate in candidates:
            warnings[candidate.name], _, mirrored = candidate.warnings(shards, rows)
            with Progress(f"Searching with {candidate.name}", len(rows), "crops") as progress:
                if faces is None:
                    batches = candidate.batches(shards, rows, device, mirrored=mirrored)
                else:
                    batches = chain(
                        faces.batches(shards, enrolled, device, mirrored=False),
                        candidate.batches(shards, probes, device, mirrored=mirrored, as_faces=True),
                    )
                found = identify(
                    candidate.name, searches, _counted(batches, progress), out, options.resamples, options.seed
                )
            findings.identifications.append(found)
        results = [each.as_row() for each in findings.identifications]
        tables = [identification_table(findings.identifications)]
        return _write(staging, protocols.IDENTIFICATION, shards, results, tables, findings, notes, warnings, options)


def _counted(batches: Iterator[tuple[T, Floats]], progress: Progress) -> Iterator[tuple[T, Floats]]:
    for batch in batches:
        progress.advance(len(batch[1]))
        yield batch


def _verify(
    candidates: Sequence[Candidate],
    shards: ShardSet,
    available: NDArray[np.bool_],
    out: Path,
    options: EvaluateOptions,
    device: torch.device,
) -> Evaluation:
    protocol = protocols.choose(shards, options)
    grouping = None if options.by is None else Grouping(shards, options)
    wanted = [part for part in protocol.trials if any(candidate.takes(part) for candidate in candidates)]
    lists = [scorable(part, available, shards) for part in wanted]
    notes, findings = [*_data_notes(shards, lists), *protocol.notes], Findings()
    with replacing_report(out) as staging:
        saved = [ScoreStore(staging, trials) for trials in lists]
        scored = [
            _score(candidate, number, saved, shards, out / "descriptors", device)
            for number, candidate in enumerate(candidates)
        ]
        with Progress("Measuring", len(saved), "lists") as progress:
            for each in saved:
                each.write_pairs(shards)
                bootstrap = Bootstrap(each.trials, shards.labels, options.resamples, options.seed)
                _analyse(each, candidates, bootstrap, grouping, findings)
                progress.advance(1)
        warnings = {candidate.name: each.warnings for candidate, each in zip(candidates, scored, strict=True)}
        if len(candidates) > fusion.MOST_MODELS:
            notes.append(f"With over {fusion.MOST_MODELS} models, only pairs and all of them together are fused.")
        rows, tables = _summarise(staging, protocol.name, shards, candidates, findings, options)
        evaluation = _write(staging, protocol.name, shards, rows, tables, findings, notes, warnings, options)
    for candidate, (_, thresholds) in zip(candidates, scored, strict=True):
        if thresholds and options.calibrate is not False:
            save_thresholds(candidate.path, thresholds, regardless=bool(options.calibrate))
        elif candidate.card and options.calibrate:
            log.warning("These pairs are too few to measure a threshold for %s.", candidate.name)
    return evaluation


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
        tables.insert(-1, group_table(options.by, findings.groups))
    return [*(result.as_row() for result in findings.results), *map(asdict, findings.groups)], tables


def _write(
    out: Path,
    protocol: str,
    shards: ShardSet,
    rows: list[dict[str, Any]],
    tables: list[Table],
    findings: Findings,
    notes: list[str],
    warnings: dict[str, list[str]],
    options: EvaluateOptions,
) -> Evaluation:
    """`notes` are for all rows, and `warnings` for each model's."""
    common = {"protocol": protocol, "dataset": shards.manifest.dataset, "drawn": shards.manifest.synthetic}
    rows = [
        row | common | {"scores": row.get("scores"), "notes": notes + warnings.get(row["model"], [])} for row in rows
    ]
    publish(out / RESULTS, encode(rows))
    notes = notes + [warning for each in warnings.values() for warning in each]
    pictures = shards if options.pictures else None
    write_report(out, f"{protocol} on {shards.manifest.people}", notes, tables, findings, pictures)
    return Evaluation(rows, notes, tables)


def _available(candidates: Sequence[Candidate], shards: ShardSet) -> np.ndarray:
    """The crops that every candidate can describe, so that all are compared on the same pairs."""
    available = np.ones(len(shards), bool)
    for candidate in candidates:
        if candidate.card is None:
            available &= np.isin(np.arange(len(shards)), rows_of(candidate.path, shards))
    return available


def _data_notes(shards: ShardSet, lists: Sequence[Trials]) -> Iterator[str]:
    if shards.manifest.synthetic:
        yield "These faces are synthetic. The results say nothing about real ones."
    counts = shards.manifest.counts
    if counts.rejected and not shards.has_poses:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.rejected.items())
        yield f"The set left out {sum(counts.rejected.values()):,} of its {counts.inputs:,} inputs: {reasons}."
    checksums = shards.photo_checksums()
    for trials in lists:
        copies = np.count_nonzero(checksums[trials.first[0]] == checksums[trials.second[0]]) if trials.headline else 0
        if copies:
            yield f"In {copies:,} pairs of “{trials.name}”, both sides are the same photo, byte for byte."
        if trials.counts != trials.expected:
            (genuine, impostor), (all_genuine, all_impostor) = trials.counts, trials.expected
            yield (
                f"“{trials.name}” is incomplete: {genuine:,} of {all_genuine:,} genuine and {impostor:,} of "
                f"{all_impostor:,} impostor pairs. The rest lack a crop or a descriptor. "
                "Lost faces are often the hard ones, so this flatters."
            )


class _Scored(NamedTuple):
    # What a candidate's results must be read with.
    warnings: list[str]
    thresholds: Thresholds | None


def _score(
    candidate: Candidate, number: int, saved: Sequence[ScoreStore], shards: ShardSet, cache: Path, device: torch.device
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
    for each in mine:
        scores = {metric: score_trials(each.trials, rows, descriptors, metric, device) for metric in metrics}
        each.write(each.name(number, candidate.name), scores)
        if each is calibrating and candidate.card:
            where = " ".join([f"{each.trials.counts[1]:,} impostor pairs of {shards.manifest.people}.", *warnings])
            thresholds = measure_thresholds(
                candidate.path,
                scores["cosine"],
                each.trials.genuine,
                where,
                unseen=is_unseen,
                cosines=len(each.trials.first),
            )
    if "chi2" not in metrics:
        warnings.append(f"{candidate.name} has signed descriptors, on which χ² means nothing.")
    return _Scored(warnings, thresholds)


def _analyse(
    saved: ScoreStore,
    candidates: Sequence[Candidate],
    bootstrap: Bootstrap,
    grouping: Grouping | None,
    findings: Findings,
) -> None:
    files = {
        candidate.name: saved.name(number, candidate.name)
        for number, candidate in enumerate(candidates)
        if candidate.takes(saved.trials)
    }
    for metric in METRICS:
        analysis = Analysis(saved.trials, metric, bootstrap, findings)
        scores = {name: values for name, file in files.items() if (values := saved.read(file, metric)) is not None}
        for name, values in scores.items():
            analysis.add_model(name, values, files[name])
            if grouping and saved.trials.headline:
                findings.groups += grouping.results(name, saved.trials, metric, values)
        if saved.trials.headline and len(scores) > 1:
            analysis.add_fusions(scores)
