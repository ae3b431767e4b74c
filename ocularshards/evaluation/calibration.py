"""Measuring and keeping the thresholds and the measure of quality that `compare` and `search` decide by."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ocularshards.base.files import locked, publish, sha256
from ocularshards.base.progress import log
from ocularshards.base.records import encode
from ocularshards.cropping.spoiling import RUINS, Spoiling
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.candidates import Candidate, Experiment
from ocularshards.evaluation.results import Findings
from ocularshards.evaluation.statistics import measurable, operating_points, sorted_scores
from ocularshards.evaluation.trials import Trials, cosines_of, rows_needed
from ocularshards.inference.describer import Describer, open_model
from ocularshards.inference.descriptors import Floats
from ocularshards.inference.provenance import has_other_spacing
from ocularshards.inference.quality import Quality
from ocularshards.inference.thresholds import (
    Tail,
    Threshold,
    Thresholds,
    as_stored,
    by_cosines,
    load_thresholds,
    thresholds_path,
)
from ocularshards.models.card import Card, fingerprint, is_onnx, read_card
from ocularshards.shards.shardset import ShardSet

# The crops that each ruin is the mean of, and the pairs of each kind that the usual quality is taken from.
_RUINED, _CLEAN_PAIRS = 32, 4000
# The most genuine pairs, and the most impostor pairs, that are scored eye by eye.
_PAIRS = 300_000


@dataclass(frozen=True)
class Scored:
    """A model's descriptors of a list's crops. What is measured from them is computed when it is first needed."""

    open: Callable[[], Describer]
    shards: ShardSet
    mirrored: bool
    trials: Trials
    # In ascending order, with a descriptor for each.
    rows: NDArray[np.integer]
    descriptors: Floats
    # The cosine of each trial.
    scores: Floats

    @cached_property
    def _model(self) -> Describer:
        return self.open()

    def describe(
        self, rows: NDArray[np.integer], spoiling: Spoiling, advance: Callable[[int], None] = lambda count: None
    ) -> Floats:
        return self._model.describe_rows(self.shards, rows, advance, mirrored=self.mirrored, spoiling=spoiling)

    def of_each_eye(self, trials: Trials, descriptors: Floats) -> Floats:
        """Return the cosines of some trials, as trials × eyes."""
        return np.column_stack([cosines_of(each, self.rows, descriptors) for each in trials.by_eye()])

    @cached_property
    def quality(self) -> Quality:
        rng, rows = np.random.default_rng(0), rows_needed([self.trials], len(self.shards))
        ruined = np.sort(rng.permutation(rows)[:_RUINED])
        pairs = sample_of(self.trials, _CLEAN_PAIRS)
        first, second = (self.descriptors[np.searchsorted(self.rows, side.T)] for side in (pairs.first, pairs.second))
        ruins, same = [self.describe(ruined, ruin) for ruin in RUINS], pairs.genuine
        scores = self.of_each_eye(pairs.keeping(same), self.descriptors).mean(axis=1)
        quality = Quality.measure(ruins, first[~same], second[~same])
        return quality.sparing(first[same], second[same], scores, self.thresholds.usual[1].score)

    @cached_property
    def thresholds(self) -> Thresholds:
        """The thresholds that the scores give. They lack the quality, and what says whose they are."""
        found = _measured(self.scores, self.trials.genuine, len(self.trials.first))
        if found.cosines == 1:
            return found
        sample = sample_of(self.trials)
        single = self.of_each_eye(sample, self.descriptors).ravel()
        return replace(found, one_eye=_measured(single, sample.genuine.repeat(2), 1, found.impostors))


def sample_of(trials: Trials, most: int = _PAIRS) -> Trials:
    """Return a seeded sample of at most so many genuine pairs, and as many impostor pairs."""
    rng, chosen = np.random.default_rng(0), np.zeros(len(trials.genuine), bool)
    for kind in (np.flatnonzero(trials.genuine), np.flatnonzero(~trials.genuine)):
        chosen[rng.choice(kind, min(most, len(kind)), replace=False)] = True
    return trials.keeping(chosen)


def _measured(scores: Floats, genuine: NDArray[np.bool_], cosines: int, impostors: int = 0) -> Thresholds:
    """Return the thresholds at the EER and at each FMR that the impostor pairs, or so many, suffice for."""
    same, other = sorted_scores(scores, genuine)
    levels = operating_points(same, other, impostors or len(other))
    points = {
        name: Threshold(level, float((other >= level).mean()), float((same < level).mean()))
        for name, level in levels.items()
    }
    quantiles = tuple(np.quantile(same, np.linspace(0, 1, 101)).astype(float).round(5).tolist())
    tail = Tail.fit(other) if len(points) > 1 else None
    return Thresholds("", "", points, len(other), cosines=cosines, tail=tail, genuine=quantiles)


def measure_thresholds(
    candidate: Candidate, scored: Scored, measured_on: str, *, unseen: bool, regardless: bool | None
) -> Thresholds | None:
    """Return a model's thresholds, or None where the pairs are too few for an FMR of 1%.

    Quality takes some hundred more crops, so it is measured only where they may replace the model's earlier ones.
    """
    impostors, cosines = scored.trials.counts[1], len(scored.trials.first)
    if not measurable(impostors) or regardless is False:
        return None
    about = Thresholds(sha256(candidate.path), measured_on, {}, impostors, unseen, cosines)
    with suppress(OcularshardsError, OSError):
        if not regardless and _Earlier.of(candidate.path).outranking(about):
            return about
    return replace(
        scored.thresholds,
        model_checksum=about.model_checksum,
        measured_on=measured_on,
        unseen=unseen,
        quality=scored.quality,
    )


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

    Earlier ones of the same kind are replaced if they do not outrank these, or `regardless`. A failure here leaves the
    evaluation's results as they are.
    """
    assert measured.cosines is not None
    try:
        with locked(thresholds_path(path).with_suffix(".lock")):
            earlier = _Earlier.of(path)
            kept = (earlier.carried | earlier.beside).get(measured.cosines)
            kind = ("one eye", "both eyes")[measured.cosines - 1] if earlier.card.geometry.crop == "eyes" else "faces"
            if kept and not regardless and (earlier.outranking(measured) or not measured.quality):
                log.info(
                    "%s keeps its thresholds for %s, from %s --calibrate replaces them.", path, kind, kept.measured_on
                )
                return
            own = replace(measured, model=earlier.fingerprint)
            publish(thresholds_path(path), encode(as_stored(earlier.beside | {measured.cosines: own})))
        change = f", in place of those from {kept.measured_on}" if kept else "."
        log.info("%s has new thresholds for %s%s", path, kind, change)
    except (OcularshardsError, OSError) as error:
        log.warning("%s. `compare` will have no threshold from this evaluation.", str(error).rstrip("."))


@dataclass(frozen=True, slots=True)
class _Earlier:
    """A model's thresholds by their kinds: those beside its file, and those that the file carries."""

    card: Card
    fingerprint: str | None
    beside: dict[int, Thresholds]
    carried: dict[int, Thresholds]

    @classmethod
    def of(cls, path: Path) -> _Earlier:
        model = open_model(path, "cpu") if is_onnx(path) else None
        card, own = (model.card, model.fingerprint) if model else (read_card(path), fingerprint(path))
        beside, carried = load_thresholds(path, own), model.thresholds if model else None
        return cls(card, own, by_cosines(beside, card.geometry), by_cosines(carried, card.geometry))

    def outranking(self, new: Thresholds) -> bool:
        """Return whether those of the same kind stay. Those from the training people give way to a better test."""
        cosines = new.cosines or 0
        if (old := (self.carried | self.beside).get(cosines)) is None:
            return False
        if not old.quality:
            return old.unseen and not new.unseen
        # An export does not know whom it was trained on, so new ones may be worse than its own with no way to tell.
        return cosines not in self.beside or old.unseen or not (new.unseen or new.impostors > old.impostors)
