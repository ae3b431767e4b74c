"""Decision thresholds, measured by an evaluation and kept beside the model for `compare`."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.metrics import Roc, measurable, sorted_scores, threshold_at
from ocularshards.files import publish, sha256
from ocularshards.progress import log
from ocularshards.records import Record, decode, encode

FORMAT_VERSION = 1


class Threshold(Record, frozen=True):
    """A cosine, and the rates that it gave, as fractions."""

    score: float
    fmr: float
    fnmr: float


class Thresholds(Record, frozen=True):
    model_checksum: str
    measured_on: str
    # At the EER, then at each FMR that the pairs sufficed for.
    points: dict[str, Threshold]
    format_version: int = FORMAT_VERSION


def _path(model: Path) -> Path:
    return model.with_suffix(".thresholds.json")


def save_thresholds(model: Path, scores: NDArray[np.float32], genuine: NDArray[np.bool_], measured_on: str) -> None:
    """Too few pairs for any FMR do not replace what an earlier evaluation measured."""
    same, other = sorted_scores(scores, genuine)
    if not measurable(len(other)) and load_thresholds(model):
        return
    targets = {"eer": min(Roc.of_sorted(same, other).eer, 1 - 1 / len(other))} | {
        f"{fmr:g}": fmr for fmr in measurable(len(other))
    }
    levels = {name: threshold_at(other, fmr) for name, fmr in targets.items()}
    points = {
        name: Threshold(level, float((other >= level).mean()), float((same < level).mean()))
        for name, level in levels.items()
    }
    try:
        publish(_path(model), encode(Thresholds(sha256(model), measured_on, points)))
    except OcularshardsError as error:
        log.warning("%s. `compare` will have no threshold from this evaluation.", error)


def load_thresholds(model: Path) -> Thresholds | None:
    """None unless this very model has been evaluated."""
    if not _path(model).exists():
        return None
    thresholds = decode(_path(model).read_bytes(), Thresholds, FORMAT_VERSION, _path(model))
    return thresholds if thresholds.model_checksum == sha256(model) else None
