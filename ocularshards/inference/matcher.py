"""A model in use: it is loaded once, and then takes photos one at a time."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ocularshards.base.files import StrPath
from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError, UnusablePhoto
from ocularshards.inference.describer import open_model
from ocularshards.inference.descriptors import Floats, check_descriptors, unit_length
from ocularshards.inference.gallery import Gallery, Match
from ocularshards.inference.photos import Image, Landmarks, PhotoCropper, as_trained
from ocularshards.inference.provenance import check_agreement
from ocularshards.inference.quality import Quality, mean_of_used
from ocularshards.inference.thresholds import Levels, Threshold, as_stored, deciding, level_for, thresholds_of
from ocularshards.models.card import model_path
from ocularshards.options import DEFAULT_FPIR, LandmarkOptions

# The descriptor of each crop of one photo, by its side.
Template = Mapping[str, Floats]


@dataclass(frozen=True, slots=True)
class Comparison:
    """The cosine, averaged over the usable eyes. There is a decision once an evaluation has measured a threshold."""

    score: float
    threshold: Threshold | None = None
    measured_on: str | None = None
    # That of the poorest crop that was used: 1 for a usual crop of the evaluation, and 0 for a ruined one.
    quality: float | None = None
    # Why there is no threshold.
    undecided: str | None = None

    @property
    def same(self) -> bool | None:
        return None if self.threshold is None else self.score >= self.threshold.score


@dataclass(frozen=True, slots=True)
class Ranking:
    """The best matches in a gallery, best first. Each enrolled person has at most one."""

    matches: list[Match]
    # How many of the gallery's photos the probe was compared with.
    searched: int
    # For a photo that is usable as a whole. With an FPIR, its rates are estimates.
    threshold: Threshold | None = None
    measured_on: str | None = None
    # Why there is no threshold.
    undecided: str | None = None

    @property
    def passing(self) -> list[Match] | None:
        """The matches that pass, where there is a threshold."""
        return None if self.threshold is None else [match for match in self.matches if match.passes]

    @property
    def identity(self) -> str | None:
        """The enrolled person whom the probe shows, if any passes."""
        return next((match.identity for match in self.matches if match.passes), None)


class _Photo(NamedTuple):
    name: str
    # The descriptor of each side, of unit length.
    units: dict[str, Floats]

    def stack(self, sides: list[str]) -> Floats:
        return np.stack([self.units[side] for side in sides])

    def usable(self, quality: Quality | None) -> list[str]:
        """Return the sides that may be used, and refuse the photo if none may."""
        sides = list(self.units)
        return np.array(sides)[quality.check(self.stack(sides), self.name)].tolist() if quality else sides


class Matcher:
    """A model and its detector, loaded once. Several threads may use it at the same time.

    A photo is a path, the bytes of an image file, or a uint8 array of height × width × 3 in RGB order. What `embed`
    gave for a photo may stand in its place. Every method raises `UnusablePhoto` for one that cannot be recognised.

    Args:
        run: A run's folder, a model file, or an ONNX file. The last needs no torch.
        options: Where landmarks come from. With `format="eyes"`, the photos are images of one eye.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """

    def __init__(self, run: StrPath, options: LandmarkOptions | None = None, *, trust_code: bool = False):
        options = options or LandmarkOptions()
        self._run, self._model = run, open_model(run, options.device, trust_code=trust_code)
        self._cropper = PhotoCropper(as_trained(self._model.card.geometry, options))
        self._stored = thresholds_of(model_path(run), self._model)
        self._kinds, self.thresholds = deciding(self._stored), as_stored(self._stored)

    def embed(self, photo: Image, *, landmarks: Landmarks | None = None, side: str | None = None) -> dict[str, Floats]:
        """Return the descriptors of a photo: one for "left" and one for "right", or one for its only crop.

        Args:
            photo: Of a face, or of one eye.
            landmarks: x and y of the eye on the photo's left and of the other. The nose and the mouth may follow.
            side: Says that the whole image is one eye: the subject's "left" or "right".
        """
        template = self._describe(self._cropper.jpegs_of(photo, landmarks, side))
        if (kind := self._kinds.get(len(template))) and kind.quality:
            kind.quality.check(np.stack(list(template.values())), _name(photo, "the image"))
        return template

    def compare(self, first: Image | Template, second: Image | Template, *, fmr: float | None = None) -> Comparison:
        """Score two photos, and decide whether they show one person.

        Args:
            first: A photo.
            second: Another.
            fmr: Chooses among the measured thresholds. Default: 0.001, or 0.01 where the pairs were too few for that.
        """
        one, other = self._photo(first, "the first photo"), self._photo(second, "the second photo")
        lengths = {len(each) for each in (*one.units.values(), *other.units.values())}
        if len(lengths) > 1:
            raise OcularshardsError(f"Descriptors of {min(lengths)} and {max(lengths)} values are not of one model.")
        cosines = min(len(one.units), len(other.units))
        kind = self._kinds.get(cosines)
        quality = kind.quality if kind else None
        mine, theirs = one.usable(quality), other.usable(quality)
        if shared := [side for side in mine if side in theirs]:
            mine = theirs = shared
        elif one.units.keys() & other.units.keys():
            raise UnusablePhoto(f"Cannot compare {one.name} with {other.name}: neither eye is usable in both.")
        elif {*mine, *theirs} == {"left", "right"} and len(mine) == len(theirs):
            log.warning("One image is of a left eye and one of a right eye. Thresholds are measured on the same eye.")
        else:
            raise OcularshardsError(
                "One image is of an eye of unknown side, and cannot be compared with an eye whose side is known."
            )
        score = float(np.vecdot(one.stack(mine), other.stack(theirs)).mean())
        levels = self._named(cosines, fmr) or (kind.usual if kind else None)
        if not (kind and quality and levels):
            return Comparison(score, undecided=self._undecided(cosines))
        if len(mine) < cosines:
            log.info("Only the %s eye is usable in both photos.", mine[0])
        threshold, used = levels[len(mine) - 1], np.ones(len(mine), bool)
        likeness = quality.likeness(np.stack([one.stack(mine), other.stack(theirs)]))
        qualities = quality.of(likeness).min(axis=1).tolist()
        if threshold.score <= score < quality.raised(level_for(levels, used), likeness[0], likeness[1], used):
            raise UnusablePhoto(
                f"Cannot decide on {one.name} and {other.name}: they are poor in the same way (quality "
                f"{qualities[0]:.2f} and {qualities[1]:.2f}), and strangers would score as high. Take either again."
            )
        return Comparison(score, threshold, kind.measured_on, min(qualities))

    def search(
        self,
        gallery: Gallery | StrPath,
        photo: Image | Template,
        *,
        top: int = 5,
        fpir: float | None = None,
        fmr: float | None = None,
    ) -> Ranking:
        """Find the people of a gallery who are most like a photo, or where it names none, the photos.

        Args:
            gallery: What `enrol` or `embed` wrote with this model. A path is read again for each search.
            photo: The probe.
            top: How many matches to give.
            fpir: The share of strangers who may match anyone in the whole gallery. Default: 0.01.
            fmr: In place of that, chooses among the thresholds that were measured for one comparison.
        """
        if top < 1:
            raise OcularshardsError(f"--top must be 1 or more, not {top}.")
        if fpir is not None and (fmr is not None or not 0 < fpir < 1):
            raise OcularshardsError("--fpir takes a share between 0 and 1, such as 0.01, and goes without --fmr.")
        gallery = gallery if isinstance(gallery, Gallery) else Gallery(gallery, in_memory=False)
        advice = "Enrol or embed the gallery's photos again with this model, and without --as-faces."
        check_agreement(self._model.provenance, gallery.file.provenance, advice)
        if gallery.file.mirrored and isinstance(photo, Mapping):
            raise OcularshardsError(f"The crops of {gallery.path} were mirrored. Search it with the photo itself.")
        probe = self._photo(photo, "the photo", mirrored=gallery.file.mirrored)
        sides = list(probe.units)
        rows, units = gallery.rows_for(sides), probe.stack(sides)
        used, counts = rows >= 0, np.count_nonzero(rows >= 0, axis=1)
        cosines = int(counts.min(where=counts > 0, initial=len(sides)))
        kind = self._kinds.get(cosines)
        quality = kind.quality if kind else None
        used &= np.isin(sides, probe.usable(quality))
        found, survey = gallery.cosines(units, quality)
        used &= survey.usable[rows] if survey else True
        photos = np.flatnonzero(used.any(axis=1))
        rows, used = rows[photos], used[photos]
        scores = mean_of_used(found[rows, np.arange(len(sides))], used)

        levels = self._named(cosines, fmr)
        if kind and survey and fmr is None:
            people = np.count_nonzero(np.bincount(gallery.people[photos]))
            levels = kind.for_search(fpir or DEFAULT_FPIR, len(photos), int(people), survey.tail)
        if not (kind and quality and survey and levels):
            few = (
                f"The evaluation of {self._run} had too few pairs for an FPIR of {fpir or DEFAULT_FPIR:g} among "
                f"{len(photos):,} photos. Evaluate it on more people with --calibrate, or allow a higher --fpir."
            )
            matches = gallery.best(photos, scores, None, top)
            return Ranking(matches, len(photos), undecided=few if kind else self._undecided(cosines))
        needed = level_for(levels, used)
        near = np.flatnonzero(scores >= needed)
        needed[near] = quality.raised(needed[near], quality.likeness(units), survey.likeness[rows[near]], used[near])
        threshold = levels[int(used.sum(axis=1).max(initial=1)) - 1]
        return Ranking(gallery.best(photos, scores, scores >= needed, top), len(photos), threshold, kind.measured_on)

    def _describe(self, jpegs: Mapping[str, bytes], mirrored: bool = False) -> dict[str, Floats]:
        descriptors = np.concatenate(list(self._model.describe(list(jpegs.values()), mirrored=mirrored)))
        return dict(zip(jpegs, descriptors, strict=True))

    def _photo(self, photo: Image | Template, unnamed: str, *, mirrored: bool = False) -> _Photo:
        template = photo if isinstance(photo, Mapping) else self._describe(self._cropper.jpegs_of(photo), mirrored)
        sides = ("left", "right", "unknown") if self._model.card.geometry.crop == "eyes" else ("face",)
        lengths = {len(kind.quality.vectors[0]) for kind in self._kinds.values() if kind.quality}
        with suppress(ValueError, TypeError):
            values = np.array(list(template.values()), np.float32)
            if {*template} <= {*sides} and values.ndim == 2 and 0 < len(values) <= 2 and np.isfinite(values).all():
                if lengths - {values.shape[1]}:
                    raise OcularshardsError(
                        f"Descriptors of {values.shape[1]} and {min(lengths)} values are not of one model."
                    )
                units = unit_length(check_descriptors(values, "This template"))
                return _Photo(_name(photo, unnamed), dict(zip(template, units, strict=True)))
        raise OcularshardsError(
            f"This is not what `embed` gives for {self._run}: a vector of finite numbers under {' or '.join(sides)}."
        )

    def _named(self, cosines: int, fmr: float | None) -> Levels | None:
        """Return the thresholds at an `fmr`, if one is given, and refuse one that was not measured."""
        if fmr is None:
            return None
        if (kind := self._kinds.get(cosines)) is None:
            raise OcularshardsError(self._undecided(cosines))
        if f"{fmr:g}" in kind.points:
            return kind.named(f"{fmr:g}")
        measured = ", ".join(name for name in kind.points if name != "eer") or "none"
        raise OcularshardsError(
            f"No threshold was measured at an FMR of {fmr:g}. The FMRs that the pairs sufficed for: {measured}."
        )

    def _undecided(self, cosines: int) -> str:
        """Say why a mean of so many cosines has no threshold."""
        cause = f"{self._run} has no measured thresholds."
        if cosines in self._stored:
            cause = f"The thresholds of {self._run} are from a version that let strangers pass in poor photos."
        elif self._stored:
            cause = (
                f"The thresholds of {self._run} are for {min(self._stored)} eye(s), and so do not hold for {cosines}."
            )
        return f"{cause} Run `ocularshards evaluate` on it, with 1,000 impostor pairs or more of such images."


def _name(photo: object, unnamed: str) -> str:
    return str(photo) if isinstance(photo, str | os.PathLike) else unnamed


def compare(
    run: StrPath,
    first: Image,
    second: Image,
    options: LandmarkOptions | None = None,
    *,
    fmr: float | None = None,
    trust_code: bool = False,
) -> Comparison:
    """Score two photos, and decide whether they show one person.

    Args:
        run: A run's folder, a model file, or an ONNX file.
        first: A photo.
        second: Another.
        options: Where their landmarks come from. With `format="eyes"`, they are images of one eye.
        fmr: Chooses among the measured thresholds. Default: 0.001, or 0.01 where the pairs were too few for that.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """
    return _for_one_use(run, options, trust_code).compare(first, second, fmr=fmr)


def search(
    run: StrPath,
    gallery: StrPath,
    photo: Image,
    options: LandmarkOptions | None = None,
    *,
    top: int = 5,
    fpir: float | None = None,
    fmr: float | None = None,
    trust_code: bool = False,
) -> Ranking:
    """Find the people of a gallery who are most like a photo, or where it names none, the photos.

    Args:
        run: A run's folder, a model file, or an ONNX file.
        gallery: A Parquet file that `enrol` or `embed` wrote with that model.
        photo: The probe.
        options: Where its landmarks come from. With `format="eyes"`, it is an image of one eye.
        top: How many matches to give.
        fpir: The share of strangers who may match anyone in the whole gallery. Default: 0.01.
        fmr: In place of that, chooses among the thresholds that were measured for one comparison.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """
    return _for_one_use(run, options, trust_code).search(gallery, photo, top=top, fpir=fpir, fmr=fmr)


def _for_one_use(run: StrPath, options: LandmarkOptions | None, trust_code: bool) -> Matcher:
    """Return a matcher that stays on the CPU by default: starting a GPU takes longer than a few crops do."""
    options = options or LandmarkOptions()
    return Matcher(run, replace(options, device="cpu") if options.device == "auto" else options, trust_code=trust_code)
