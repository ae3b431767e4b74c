"""Evaluating identification: whom each model takes each probe for."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation import protocols
from ocularshards.evaluation.candidates import Candidate
from ocularshards.evaluation.gallery_search import identify
from ocularshards.evaluation.notes import Note
from ocularshards.evaluation.output import Evaluation, data_notes, write_results
from ocularshards.evaluation.protocols import gallery
from ocularshards.evaluation.report.rate_tables import identification_table
from ocularshards.evaluation.results import Findings
from ocularshards.evaluation.score_store import replacing_report
from ocularshards.inference.vectors import Floats
from ocularshards.options import EvaluateOptions
from ocularshards.progress import Progress
from ocularshards.shards.shardset import ShardSet


def evaluate_identification(
    candidates: Sequence[Candidate],
    faces: Candidate | None,
    shards: ShardSet,
    available: NDArray[np.bool_],
    out: Path,
    options: EvaluateOptions,
) -> Evaluation:
    if options.by is not None:
        raise OcularshardsError("--by is for protocols of pairs.")
    searches, own_notes = gallery.searches(shards, options.gallery, available)
    enrolled = np.concatenate([each.gallery.ravel() for each in searches])
    probes = np.concatenate([each.probes.ravel() for each in searches])
    rows = np.sort(np.append(enrolled, probes))
    if faces is not None:
        own_notes.append(f"The gallery has the whole faces of {faces.path.name}, and only the probes are the model's.")
    notes, findings, warnings = [*data_notes(shards, []), *map(Note, own_notes)], Findings(), {}
    with replacing_report(out) as staging:
        for candidate in candidates:
            warnings[candidate.name], _, mirrored = candidate.warnings(shards, rows)
            with Progress(f"Searching with {candidate.name}", len(rows), "crops") as progress:
                if faces is None:
                    batches = candidate.batches(shards, rows, options.device, mirrored=mirrored)
                else:
                    batches = chain(
                        faces.batches(shards, enrolled, options.device, mirrored=False),
                        candidate.batches(shards, probes, options.device, mirrored=mirrored, as_faces=True),
                    )
                found = identify(
                    candidate.name, searches, _counted(batches, progress), out, options.resamples, options.seed
                )
            findings.identifications.append(found)
        results = [each.as_row() for each in findings.identifications]
        tables = [identification_table(findings.identifications)]
        return write_results(
            staging, protocols.IDENTIFICATION, shards, candidates, results, tables, findings, notes, warnings, options
        )


def _counted[T](batches: Iterator[tuple[T, Floats]], progress: Progress) -> Iterator[tuple[T, Floats]]:
    for batch in batches:
        progress.advance(len(batch[1]))
        yield batch
