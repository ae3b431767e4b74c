"""Whether two photos show one person."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ocularshards.building.plan import make_plan
from ocularshards.building.run import cropper_for
from ocularshards.cropping.status import MEANINGS, Rejected, Status
from ocularshards.devices import choose_device
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.descriptors import describe
from ocularshards.evaluation.embedding import as_trained
from ocularshards.evaluation.scores import score_pairs
from ocularshards.evaluation.thresholds import Threshold, Thresholds, load_thresholds
from ocularshards.files import StrPath
from ocularshards.models.storage import load_model, model_path
from ocularshards.options import BuildOptions, LandmarkOptions
from ocularshards.sources import loose
from ocularshards.sources.catalog import faces_of


@dataclass(frozen=True, slots=True)
class Comparison:
    """The cosine, averaged over the two eyes. There is a decision once the model has been evaluated."""

    score: float
    threshold: Threshold | None = None
    measured_on: str | None = None

    @property
    def same(self) -> bool | None:
        return None if self.threshold is None else self.score >= self.threshold.score


def compare(
    run: StrPath, first: StrPath, second: StrPath, options: LandmarkOptions | None = None, *, fmr: float | None = None
) -> Comparison:
    """`fmr` chooses among the measured thresholds. The default is 0.001, or the nearest that the pairs sufficed for."""
    options = options or LandmarkOptions()
    # Starting a GPU takes longer than four crops do.
    device = choose_device("cuda") if options.device == "cuda" else torch.device("cpu")
    model = load_model(run, device)
    jpegs = [
        jpeg for photo in (first, second) for jpeg in _crops(Path(photo), as_trained(model.card.geometry, options))
    ]
    descriptors, rows = np.concatenate(list(describe(model, jpegs, device))), np.arange(len(jpegs), dtype=np.int32)
    mine, theirs = np.split(rows, 2)
    score = float(score_pairs(descriptors, mine, theirs, "cosine", device).mean())
    if (thresholds := load_thresholds(model_path(run))) is None:
        if fmr is not None:
            raise OcularshardsError(f"{run} has no measured thresholds. Run `ocularshards evaluate` on it first.")
        return Comparison(score)
    return Comparison(score, _choose(thresholds, fmr), thresholds.measured_on)


def _choose(thresholds: Thresholds, fmr: float | None) -> Threshold:
    for name in ("0.001", "0.01", "eer") if fmr is None else (f"{fmr:g}",):
        if name in thresholds.points:
            return thresholds.points[name]
    measured = ", ".join(name for name in thresholds.points if name != "eer") or "none"
    raise OcularshardsError(
        f"No threshold was measured at an FMR of {fmr:g}. The FMRs that the pairs sufficed for: {measured}."
    )


def _crops(path: Path, options: BuildOptions) -> list[bytes]:
    if path.is_dir():
        raise OcularshardsError(f"{path} is a folder, not a photo.")
    catalog = loose.read(path, options)
    cropper, (face,) = cropper_for(catalog, options), faces_of(catalog.faces)
    try:
        if status := make_plan(catalog, cropper.options).statuses[0]:
            raise Rejected(Status(status))
        if (outcome := cropper(face, face.read(catalog.root))).status:
            raise Rejected(outcome.status)
    except Rejected as rejection:
        raise OcularshardsError(f"Cannot use {path}: {MEANINGS[rejection.status]}.") from None
    return list(outcome.jpegs.values())
