"""VGGFace2-Pose: within the frontal pose, within the three-quarter one, across the two, and all three pooled."""

import numpy as np
import pyarrow.compute as pc

from ocularshards.evaluation.trials import Faces, Protocol
from ocularshards.options import EvaluateOptions
from ocularshards.shards.format import FACES
from ocularshards.shards.shardset import ShardSet
from ocularshards.sources.vggface2 import PER_POSE, POSES

NEEDS = "VGGFace2 with --split pose"


def protocol(shards: ShardSet, options: EvaluateOptions) -> Protocol:
    faces = Faces.of(shards)
    # faces.parquet has a row for each line of the list, kept or not.
    listed = pc.index_in(shards.table(FACES, columns=["source"])["source"], faces.sources).fill_null(-1)
    frontal, turned, _ = np.asarray(listed).reshape(-1, len(POSES), PER_POSE).transpose(1, 0, 2)
    within, across = np.triu_indices(PER_POSE, 1), np.indices((PER_POSE, PER_POSE)).reshape(2, -1)
    subject, other = np.nonzero(~np.eye(len(frontal), dtype=bool))
    subsets = {}
    for name, a, b, (i, j) in (
        ("frontal", frontal, frontal, within),
        ("three-quarter", turned, turned, within),
        ("cross", frontal, turned, across),
    ):
        # An impostor trial is a subject's first photo against the second of another.
        first, second = np.append(a[:, i], a[subject, 0]), np.append(b[:, j], b[other, 1])
        subsets[name] = first, second, np.arange(len(first)) < len(a) * len(i)
    first, second, genuine = map(np.concatenate, zip(*subsets.values(), strict=True))
    subsets["all"] = first, second, genuine
    return Protocol("pose", [faces.trials(name, *pairs) for name, pairs in subsets.items()], [])
