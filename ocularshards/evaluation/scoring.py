"""From descriptors to the scores of a protocol's trials."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.scores import Floats, Metric, score_pairs
from ocularshards.evaluation.trials import Trials
from ocularshards.shards.shardset import ShardSet


def rows_needed(trials: Sequence[Trials], crops: int) -> NDArray[np.int64]:
    needed = np.zeros(crops + 1, bool)
    for part in trials:
        needed[part.first], needed[part.second] = True, True
    return np.flatnonzero(needed[:-1])


def scorable(trials: Trials, available: NDArray[np.bool_], shards: ShardSet) -> Trials:
    complete, trials = all(trials.counts), trials.among(available)
    if complete and not all(trials.counts) and not available.all():
        raise OcularshardsError(
            f"The descriptors cover {available.sum():,} of the {len(available):,} crops of {shards.folder}, "
            f"which leaves “{trials.name}” without pairs. A pair needs both eyes of both faces."
        )
    if not all(trials.counts):
        raise OcularshardsError(
            f"“{trials.name}” of {shards.folder} has {trials.counts[0]:,} genuine and {trials.counts[1]:,} impostor "
            "pairs. An error rate needs both: two identities, and two faces of one."
        )
    return trials


def score_trials(
    trials: Trials, rows: NDArray[np.integer], descriptors: Floats, metric: Metric, device: torch.device
) -> Floats:
    """`descriptors` are those of the set's `rows`, which must include all that the trials name."""
    place = np.zeros(rows[-1] + 1, np.int32)
    place[rows] = np.arange(len(rows))
    scores = score_pairs(descriptors, place[trials.first].ravel(), place[trials.second].ravel(), metric, device)
    mean: Floats = scores.reshape(trials.first.shape).mean(axis=0)
    return mean
