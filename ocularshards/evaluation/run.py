"""An evaluation from start to end."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ocularshards.devices import choose_device
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation import fusion, protocols
from ocularshards.evaluation.analysis import Analysis
from ocularshards.evaluation.bootstrap import Bootstrap
from ocularshards.evaluation.calibration import measure_thresholds
from ocularshards.evaluation.candidates import Entrant, fold_siblings, gather, seed_families
from ocularshards.evaluation.report import write_report
from ocularshards.evaluation.report.tables import Table, make_tables
from ocularshards.evaluation.results import Findings, differences, seed_means, sweep_means, with_fold_means
from ocularshards.evaluation.score_store import RESULTS, SavedScores, replacing_report
from ocularshards.evaluation.trials import Trials, rows_needed, scorable, score_trials
from ocularshards.evaluation.warnings import mismatches, seen_before
from ocularshards.files import StrPath, publish
from ocularshards.inference.compatibility import mirroring
from ocularshards.inference.descriptors import rows_of
from ocularshards.inference.similarity import METRICS, metrics_for
from ocularshards.inference.thresholds import Thresholds, save_thresholds
from ocularshards.options import EvaluateOptions
from ocularshards.progress import Progress, log
from ocularshards.records import encode
from ocularshards.shards.remote import fetch
from ocularshards.shards.shardset import ShardSet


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
    """Evaluate runs, model files or Parquet files of descriptors on a set, and write the report into `out`."""
    options, out, shards = options or EvaluateOptions(), Path(out), ShardSet(fetch(data))
    device = choose_device(options.device)
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    entrants = gather(named, shards, trust_code=options.trust_code)
    protocol = protocols.choose(shards, options)
    available = _available(entrants, shards)
    wanted = [part for part in protocol.trials if any(entrant.takes(part) for entrant in entrants)]
    lists = [scorable(part, available, shards) for part in wanted]
    notes, findings = [*_data_notes(shards, lists), *protocol.notes], Findings()
    with replacing_report(out) as staging:
        saved = [SavedScores(staging, trials) for trials in lists]
        scored = [
            _score(entrant, number, saved, shards, out / "descriptors", device)
            for number, entrant in enumerate(entrants)
        ]
        with Progress("Measuring", len(saved), "lists") as progress:
            for each in saved:
                each.write_pairs(shards)
                bootstrap = Bootstrap(each.trials, shards.labels, options.resamples, options.seed)
                _analyse(each, entrants, bootstrap, findings)
                progress.advance(1)
        warnings = {entrant.name: each.warnings for entrant, each in zip(entrants, scored, strict=True)}
        evaluation = _write(staging, protocol.name, shards, entrants, findings, notes, warnings, options)
    for entrant, (_, thresholds) in zip(entrants, scored, strict=True):
        if thresholds and options.calibrate is not False:
            save_thresholds(entrant.path, thresholds, regardless=bool(options.calibrate))
        elif entrant.card and options.calibrate:
            log.warning("These pairs are too few to measure a threshold for %s.", entrant.name)
    return evaluation


def _write(
    out: Path,
    protocol: str,
    shards: ShardSet,
    entrants: Sequence[Entrant],
    findings: Findings,
    notes: list[str],
    warnings: dict[str, list[str]],
    options: EvaluateOptions,
) -> Evaluation:
    results = with_fold_means(findings.results, fold_siblings(entrants))
    findings.results = [*results, *seed_means(results, seed_families(entrants))]
    findings.sweeps = sweep_means(findings.sweeps)
    if len(entrants) > fusion.MOST_MODELS:
        notes.append(f"With over {fusion.MOST_MODELS} models, only pairs and all of them together are fused.")

    common = {"protocol": protocol, "dataset": shards.manifest.dataset, "drawn": shards.manifest.drawn}
    rows = [result.as_row() | common | {"notes": notes + warnings.get(result.model, [])} for result in findings.results]
    notes += [warning for each in warnings.values() for warning in each]
    paired = list(differences(results))
    publish(out / RESULTS, encode(rows))
    publish(
        out / "comparisons.json", encode({"differences": paired, "weights": fusion.WEIGHTS, "sweeps": findings.sweeps})
    )
    drawn = shards.manifest.drawn or any(
        entrant.card and entrant.card.people.startswith("drawn ") for entrant in entrants
    )
    tables = make_tables(findings.results, paired, None if drawn else protocol)
    write_report(
        out,
        f"{protocol} on {shards.manifest.people}",
        notes,
        tables,
        findings,
        shards if options.pictures else None,
    )
    return Evaluation(rows, notes, tables)


def _available(entrants: Sequence[Entrant], shards: ShardSet) -> np.ndarray:
    """The crops that every entrant can describe, so that all are compared on the same pairs."""
    available = np.ones(len(shards), bool)
    for entrant in entrants:
        if entrant.card is None:
            available &= np.isin(np.arange(len(shards)), rows_of(entrant.path, shards))
    return available


def _data_notes(shards: ShardSet, lists: Sequence[Trials]) -> Iterator[str]:
    if shards.manifest.drawn:
        yield "These faces are drawn. The results say nothing about real ones."
    counts = shards.manifest.counts
    if counts.rejected and shards.manifest.options.split != "pose":
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.rejected.items())
        yield f"The set left out {sum(counts.rejected.values()):,} of its {counts.inputs:,} inputs: {reasons}."
    checksums = shards.photo_checksums()
    for trials in lists:
        if trials.headline and (copies := int((checksums[trials.first[0]] == checksums[trials.second[0]]).sum())):
            yield f"In {copies:,} pairs of “{trials.name}”, both sides are the same photo, byte for byte."
        if trials.counts != trials.expected:
            (genuine, impostor), (all_genuine, all_impostor) = trials.counts, trials.expected
            yield (
                f"“{trials.name}” is incomplete: {genuine:,} of {all_genuine:,} genuine and {impostor:,} of "
                f"{all_impostor:,} impostor pairs. The rest lack a crop or a descriptor. "
                "Lost faces are often the hard ones, so this flatters."
            )


class _Scored(NamedTuple):
    # What an entrant's results must be read with.
    warnings: list[str]
    thresholds: Thresholds | None


def _score(
    entrant: Entrant, number: int, saved: Sequence[SavedScores], shards: ShardSet, cache: Path, device: torch.device
) -> _Scored:
    """Save an entrant's scores."""
    mine = [each for each in saved if entrant.takes(each.trials)]
    if not mine:
        raise OcularshardsError(f"{shards.folder} has no pairs for the fold that {entrant.name} was trained on.")
    needed = rows_needed([each.trials for each in mine], len(shards))
    seen, warnings, mirrored, thresholds = [], [], None, None
    if card := entrant.card:
        seen, mirrored = seen_before(entrant.name, card, shards, needed), mirroring(entrant.name, card, shards)
        warnings = [*seen, *mismatches(entrant.name, card, shards), *filter(None, [mirrored])]
    rows, descriptors = entrant.descriptors(shards, needed, cache, device, mirrored=mirrored is not None)
    metrics = metrics_for(descriptors)
    # `compare` averages both eyes, so its thresholds come from a list that does.
    calibrating = max(reversed(mine), key=lambda each: len(each.trials.first))
    for each in mine:
        scores = {metric: score_trials(each.trials, rows, descriptors, metric, device) for metric in metrics}
        each.write(each.name(number, entrant.name), scores)
        if each is calibrating and card:
            where = " ".join([f"{each.trials.counts[1]:,} impostor pairs of {shards.manifest.people}.", *warnings])
            thresholds = measure_thresholds(entrant.path, scores["cosine"], each.trials.genuine, where, unseen=not seen)
    if "chi2" not in metrics:
        warnings.append(f"{entrant.name} has signed descriptors, on which χ² means nothing.")
    return _Scored(warnings, thresholds)


def _analyse(saved: SavedScores, entrants: Sequence[Entrant], bootstrap: Bootstrap, findings: Findings) -> None:
    files = {
        entrant.name: saved.name(number, entrant.name)
        for number, entrant in enumerate(entrants)
        if entrant.takes(saved.trials)
    }
    for metric in METRICS:
        analysis = Analysis(saved.trials, metric, bootstrap, findings)
        scores = {name: values for name, file in files.items() if (values := saved.read(file, metric)) is not None}
        for name, values in scores.items():
            analysis.add_model(name, values, files[name])
        if saved.trials.headline and len(scores) > 1:
            analysis.add_fusions(scores)
