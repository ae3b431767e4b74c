"""Measuring and keeping the thresholds that `compare` decides by."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ocularshards.base.files import locked, publish, sha256
from ocularshards.base.progress import log
from ocularshards.base.records import encode
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.candidates import Experiment
from ocularshards.evaluation.results import Findings
from ocularshards.evaluation.statistics import Roc, measurable, sorted_scores, threshold_at
from ocularshards.inference.describer import open_model
from ocularshards.inference.provenance import has_other_spacing
from ocularshards.inference.thresholds import (
    Threshold,
    Thresholds,
    as_stored,
    by_cosines,
    load_thresholds,
    thresholds_path,
)
from ocularshards.models.card import Card, fingerprint, is_onnx, read_card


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


def calibrate(experiment: Experiment, findings: Findings) -> None:
    """Keep the thresholds that were measured beside each model, as far as the options allow."""
    regardless = experiment.options.calibrate
    for candidate in experiment.candidates if findings.results and regardless is not False else ():
        if candidate.card and has_other_spacing(candidate.card, experiment.shards):
            log.info("%s gets no thresholds from these crops: `compare` cuts them at its own spacing.", candidate.name)
        elif thresholds := findings.thresholds.get(candidate.name):
            save_thresholds(candidate.path, thresholds, regardless=bool(regardless))
        elif candidate.card and regardless:
            log.warning("These pairs are too few to measure a threshold for %s.", candidate.name)


def save_thresholds(path: Path, measured: Thresholds, *, regardless: bool) -> None:
    """Keep thresholds beside those for other kinds of comparison, and say what has changed.

    Earlier ones of the same kind are replaced only if they are from the training people and from a worse test, or
    `regardless`. A failure here leaves the evaluation's results as they are.
    """
    assert measured.cosines is not None
    try:
        card, own, carried = _identity(path)
        with locked(thresholds_path(path).with_suffix(".lock")):
            beside = by_cosines(load_thresholds(path, own), card.geometry)
            earlier = beside.get(measured.cosines)
            # An export does not know whom it was trained on, so new ones may be worse than its own with no way to tell.
            kept = earlier or by_cosines(carried, card.geometry).get(measured.cosines)
            kind = ("one eye", "both eyes")[measured.cosines - 1] if card.geometry.crop == "eyes" else "faces"
            may_go = earlier and not earlier.unseen and (measured.unseen or measured.impostors > earlier.impostors)
            if kept and not may_go and not regardless:
                log.info(
                    "%s keeps its thresholds for %s, from %s --calibrate replaces them.", path, kind, kept.measured_on
                )
                return
            publish(thresholds_path(path), encode(as_stored(beside | {measured.cosines: replace(measured, model=own)})))
        change = f", in place of those from {kept.measured_on}" if kept else "."
        log.info("%s has new thresholds for %s%s", path, kind, change)
    except (OcularshardsError, OSError) as error:
        log.warning("%s. `compare` will have no threshold from this evaluation.", str(error).rstrip("."))


def _identity(path: Path) -> tuple[Card, str | None, Thresholds | None]:
    """Return a model's card, its fingerprint, and the thresholds that its file carries."""
    if not is_onnx(path):
        return read_card(path), fingerprint(path), None
    model = open_model(path, "cpu")
    return model.card, model.fingerprint, model.thresholds
