"""A model in use: it is loaded once, and then takes photos one at a time."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ocularshards.base.files import StrPath
from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError
from ocularshards.inference.describer import open_model
from ocularshards.inference.descriptors import Floats, check_descriptors, unit_length
from ocularshards.inference.gallery import Gallery, Match
from ocularshards.inference.photos import Image, Landmarks, PhotoCropper, as_trained
from ocularshards.inference.provenance import Provenance, check_agreement
from ocularshards.inference.thresholds import Threshold, as_stored, thresholds_of
from ocularshards.models.card import model_path
from ocularshards.options import LandmarkOptions

# The descriptor of each crop of one photo, by its side.
Template = Mapping[str, Floats]


@dataclass(frozen=True, slots=True)
class Comparison:
    """The cosine, averaged over the two eyes. There is a decision once an evaluation has measured a threshold."""

    score: float
    threshold: Threshold | None = None
    measured_on: str | None = None

    @property
    def same(self) -> bool | None:
        return None if self.threshold is None else self.score >= self.threshold.score


@dataclass(frozen=True, slots=True)
class Ranking:
    """The best matches in a gallery, best first."""

    matches: list[Match]
    # How many of the gallery's photos the probe was compared with.
    searched: int
    threshold: Threshold | None = None
    measured_on: str | None = None

    @property
    def passing(self) -> list[Match] | None:
        """Those that reach the threshold, where there is one."""
        threshold = self.threshold
        return None if threshold is None else [match for match in self.matches if match.score >= threshold.score]


class Matcher:
    """A model and its detector, loaded once. Several threads may use it at the same time.

    A photo is a path, the bytes of an image file, or a uint8 array of height × width × 3 in RGB order. What `embed`
    gave for a photo may stand in its place.

    Args:
        run: A run's folder, a model file, or an ONNX file. The last needs no torch.
        options: Where landmarks come from. With `format="eyes"`, the photos are images of one eye.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """

    def __init__(self, run: StrPath, options: LandmarkOptions | None = None, *, trust_code: bool = False):
        options = options or LandmarkOptions()
        self._run, self._model = run, open_model(run, options.device, trust_code=trust_code)
        self._crop = PhotoCropper(as_trained(self._model.card.geometry, options))
        self._kinds = thresholds_of(model_path(run), self._model)
        self.thresholds = as_stored(self._kinds)

    def embed(self, photo: Image, *, landmarks: Landmarks | None = None, side: str | None = None) -> dict[str, Floats]:
        """The descriptors of a photo: one for "left" and one for "right", or one for its only crop.

        Args:
            photo: Of a face, or of one eye.
            landmarks: x and y of the eye on the photo's left and of the other. The nose and the mouth may follow.
            side: Says that the whole image is one eye: the subject's "left" or "right".
        """
        return self._describe(self._crop(photo, landmarks, side))

    def compare(self, first: Image | Template, second: Image | Template, *, fmr: float | None = None) -> Comparison:
        """Score two photos, and decide whether they show one person.

        Args:
            first: A photo.
            second: Another.
            fmr: Chooses among the measured thresholds. Default: 0.001, or 0.01 where the pairs were too few for that.
        """
        one, other = self._template(first), self._template(second)
        sides = [(side, side) for side in one if side in other]
        if not sides and {*one, *other} == {"left", "right"}:
            sides = list(zip(one, other, strict=True))
            log.warning("One image is of a left eye and one of a right eye. Thresholds are measured on the same eye.")
        if not sides:
            raise OcularshardsError(
                "One image is of an eye of unknown side, and cannot be compared with an eye whose side is known."
            )
        lengths = {len(each) for each in (*one.values(), *other.values())}
        if len(lengths) > 1:
            raise OcularshardsError(f"Descriptors of {min(lengths)} and {max(lengths)} values are not of one model.")
        score = float(np.mean([one[mine] @ other[theirs] for mine, theirs in sides]))
        return Comparison(score, *self._threshold(len(sides), fmr, ("0.001", "0.01")))

    def search(
        self, gallery: Gallery | StrPath, photo: Image | Template, *, top: int = 5, fmr: float | None = None
    ) -> Ranking:
        """The photos of a gallery that are most like this one.

        Args:
            gallery: Descriptors that `embed` wrote with this model. A path is read again for each search.
            photo: The probe.
            top: How many matches to give.
            fmr: Chooses among the measured thresholds. Default: the strictest, as each photo is a chance to err.
        """
        if top < 1:
            raise OcularshardsError(f"--top must be 1 or more, not {top}.")
        gallery = gallery if isinstance(gallery, Gallery) else Gallery(gallery, in_memory=False)
        own = Provenance.of(self._run, self._model.card.geometry, self._model.fingerprint)
        advice = "Run `ocularshards embed` on the gallery's photos with this model, and without --as-faces."
        check_agreement(own, gallery.file.provenance, advice)
        if gallery.file.mirrored:
            if isinstance(photo, Mapping):
                raise OcularshardsError(f"The crops of {gallery.path} were mirrored. Search it with the photo itself.")
            photo = self._describe(self._crop(photo), mirrored=True)
        matches, searched, cosines = gallery.best(self._template(photo), top)
        return Ranking(matches, searched, *self._threshold(cosines, fmr, ("0.0001", "0.001", "0.01")))

    def _describe(self, jpegs: Mapping[str, bytes], *, mirrored: bool = False) -> dict[str, Floats]:
        descriptors = np.concatenate(list(self._model.describe(list(jpegs.values()), mirrored=mirrored)))
        return dict(zip(jpegs, descriptors, strict=True))

    def _template(self, photo: Image | Template) -> dict[str, Floats]:
        """Of unit length."""
        template = photo if isinstance(photo, Mapping) else self.embed(photo)
        sides = ("left", "right", "unknown") if self._model.card.geometry.crop == "eyes" else ("face",)
        with suppress(ValueError, TypeError):
            values = np.array(list(template.values()), np.float32)
            if {*template} <= {*sides} and values.ndim == 2 and values.size and np.isfinite(values).all():
                return dict(zip(template, unit_length(check_descriptors(values, "This template")), strict=True))
        raise OcularshardsError(
            f"This is not what `embed` gives for {self._run}: a vector of finite numbers under {' or '.join(sides)}."
        )

    def _threshold(
        self, cosines: int, fmr: float | None, usual: tuple[str, ...]
    ) -> tuple[Threshold | None, str | None]:
        """For a mean of so many cosines, and what it was measured on. Without an `fmr`, the first of the `usual`."""
        if (thresholds := self._kinds.get(cosines)) is None:
            cause = f"{self._run} has no measured thresholds. Run `ocularshards evaluate` on it first."
            for measured in self._kinds:
                cause = f"The thresholds of {self._run} are for {measured} eye(s), and so do not hold for {cosines}."
            if fmr is not None:
                raise OcularshardsError(cause)
            if self._kinds:
                log.warning("%s", cause)
            return None, None
        for name in usual if fmr is None else [f"{fmr:g}"]:
            if name in thresholds.points:
                return thresholds.points[name], thresholds.measured_on
        if fmr is not None:
            measured = ", ".join(name for name in thresholds.points if name != "eer") or "none"
            raise OcularshardsError(
                f"No threshold was measured at an FMR of {fmr:g}. The FMRs that the pairs sufficed for: {measured}."
            )
        return None, None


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
    fmr: float | None = None,
    trust_code: bool = False,
) -> Ranking:
    """Find the photos of a gallery that are most like one photo.

    Args:
        run: A run's folder, a model file, or an ONNX file.
        gallery: A Parquet file that `embed` wrote with that model.
        photo: The probe.
        options: Where its landmarks come from. With `format="eyes"`, it is an image of one eye.
        top: How many matches to give.
        fmr: Chooses among the measured thresholds. Default: the strictest.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """
    return _for_one_use(run, options, trust_code).search(gallery, photo, top=top, fmr=fmr)


def _for_one_use(run: StrPath, options: LandmarkOptions | None, trust_code: bool) -> Matcher:
    """Starting a GPU takes longer than a few crops do."""
    options = options or LandmarkOptions()
    return Matcher(run, replace(options, device="cpu") if options.device == "auto" else options, trust_code=trust_code)
