"""An evaluation from start to end."""

import os
from collections.abc import Sequence

import numpy as np

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation import protocols
from ocularshards.evaluation.candidates import Candidate, gather
from ocularshards.evaluation.identification import evaluate_identification
from ocularshards.evaluation.output import Evaluation
from ocularshards.evaluation.verification import evaluate_verification
from ocularshards.files import StrPath, local_path
from ocularshards.inference.compatibility import Provenance, check_agreement
from ocularshards.inference.descriptors import DescriptorFile
from ocularshards.options import EvaluateOptions
from ocularshards.shards.shardset import ShardSet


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
    options, out = options or EvaluateOptions(), local_path(out)
    shards = ShardSet(data, options.cache, options.cache_limit)
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    candidates = gather(named, shards, trust_code=options.trust_code)
    faces = None if options.faces is None else _teachers_faces(DescriptorFile(options.faces), candidates)
    available = _available([*candidates, *filter(None, [faces])], shards)
    has_gallery = options.gallery is not None or faces is not None
    if str(options.protocol).lower() == protocols.IDENTIFICATION or (has_gallery and not options.protocol):
        return evaluate_identification(candidates, faces, shards, available, out, options)
    if has_gallery:
        raise OcularshardsError(f"--gallery and --faces are for --protocol {protocols.IDENTIFICATION}.")
    return evaluate_verification(candidates, shards, available, out, options)


def _available(candidates: Sequence[Candidate], shards: ShardSet) -> np.ndarray:
    """The crops that every candidate can describe, so that all are compared on the same pairs."""
    available = np.ones(len(shards), bool)
    for candidate in candidates:
        if candidate.file:
            available &= np.isin(np.arange(len(shards)), candidate.file.rows_in(shards))
    return available


def _teachers_faces(file: DescriptorFile, candidates: Sequence[Candidate]) -> Candidate:
    for each in candidates:
        teacher = Provenance(f"the teacher of {each.name}", model=each.card.teacher if each.card else None)
        check_agreement(teacher, file.provenance, "Run `ocularshards embed` on the faces with the teacher.")
    return Candidate("faces", file.path, file=file)
