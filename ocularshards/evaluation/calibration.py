"""Measuring the thresholds that `compare` decides by."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ocularshards.evaluation.metrics import Roc, measurable, sorted_scores, threshold_at
from ocularshards.files import sha256
from ocularshards.inference.thresholds import Threshold, Thresholds


def measure_thresholds(
    model: Path,
    scores: NDArray[np.float32],
    genuine: NDArray[np.bool_],
    measured_on: str,
    *,
    unseen: bool,
    cosines: int,
) -> Thresholds | None:
    """None where the pairs are too few for an FMR of 1%."""
    same, other = sorted_scores(scores, genuine)
    if not measurable(len(other)):
        return None
    targets = {"eer": min(Roc.of_sorted(same, other).eer, 1 - 1 / len(other))}
    targets |= {f"{fmr:g}": fmr for fmr in measurable(len(other))}
    levels = {name: threshold_at(other, fmr) for name, fmr in targets.items()}
    points = {
        name: Threshold(level, float((other >= level).mean()), float((same < level).mean()))
        for name, level in levels.items()
    }
    return Thresholds(sha256(model), measured_on, points, len(other), unseen, cosines)
