"""What every protocol ends with: the notes on its data, results.json and the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ocularshards.evaluation.report import write_report
from ocularshards.evaluation.report.tables import Table
from ocularshards.evaluation.results import Findings
from ocularshards.evaluation.score_store import RESULTS
from ocularshards.evaluation.trials import Trials
from ocularshards.files import publish
from ocularshards.options import EvaluateOptions
from ocularshards.records import encode
from ocularshards.shards.shardset import ShardSet


@dataclass(frozen=True, slots=True)
class Evaluation:
    # The rows of results.json.
    results: list[dict[str, Any]]
    # What a reader of those must know.
    notes: list[str]
    tables: list[Table]


def data_notes(shards: ShardSet, lists: Sequence[Trials]) -> Iterator[str]:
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


def write_results(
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
