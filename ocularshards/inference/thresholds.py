"""Decision thresholds, measured by an evaluation and kept beside the model for `compare` and `search`."""

import math
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ocularshards.base.files import sha256
from ocularshards.base.records import Record, decode
from ocularshards.inference.quality import Quality
from ocularshards.shards.format import Geometry

if TYPE_CHECKING:
    from ocularshards.inference.describer import Describer

FORMAT_VERSION = 3
# A tail is fitted from this share of the scores up to the third highest.
_TAIL, _FEWEST_ABOVE = 0.02, 3
# A search's threshold needs pairs that would give this many false matches at it. Beyond that, a tail is a guess.
_LEAST_EXPECTED = 0.01
# With so many people, a gallery's own tail counts as much as the evaluation's.
_PEOPLE = 30


class Threshold(Record, frozen=True):
    """A cosine, and the rates that it gave, as fractions."""

    score: float
    fmr: float
    fnmr: float


class Tail(Record, frozen=True):
    """The highest impostor scores, as a line: the arctanh of a threshold grows evenly as its FMR falls tenfold."""

    # The thresholds at FMRs of 0.01 and 0.0001.
    scores: tuple[float, float]
    pairs: int

    @classmethod
    def fit(cls, impostor: NDArray[np.floating]) -> Tail:
        """Fit the line to sorted scores."""
        ranks = np.unique(np.geomspace(_FEWEST_ABOVE, max(_TAIL * len(impostor), 4 * _FEWEST_ABOVE), 30).astype(int))
        line = np.polyfit(-np.log10(ranks / len(impostor)), _stretched(impostor[-ranks]), 1)
        near, far = np.tanh(np.polyval(line, [2, 4])).tolist()
        return cls((near, far), len(impostor))

    def stretched_at(self, fmr: float) -> float:
        near, far = _stretched(np.array(self.scores)).tolist()
        return float(near + (far - near) * (-math.log10(fmr) - 2) / 2)


def _stretched(scores: NDArray[np.floating]) -> NDArray[np.float64]:
    return np.arctanh(scores.astype(np.float64).clip(-1 + 1e-7, 1 - 1e-7))


class Thresholds(Record, frozen=True):
    """What an evaluation has measured for one kind of comparison."""

    model_checksum: str
    measured_on: str
    # At the EER, then at each FMR that the pairs sufficed for.
    points: dict[str, Threshold]
    impostors: int = 0
    # Whether none of the test's people or photos were in the model's training.
    unseen: bool = True
    # How many cosines a score was the mean of: one for each eye. Format 1 does not say.
    cosines: int | None = None
    # The fingerprint of the whole model, whose weights may lie in other files too. Formats 1 and 2 do not say.
    model: str | None = None
    # Formats 1 and 2 lack these three, and so decide nothing. The last holds evenly spaced quantiles.
    quality: Quality | None = None
    tail: Tail | None = None
    genuine: tuple[float, ...] = ()
    # For faces of which only one eye is usable.
    one_eye: Thresholds | None = None
    # In a file, those for other numbers of cosines.
    others: tuple[Thresholds, ...] = ()
    format_version: int = FORMAT_VERSION

    def named(self, name: str) -> Levels:
        return (self.one_eye or self).points[name], self.points[name]

    @property
    def usual(self) -> Levels:
        return self.named(usual_point(self.points))

    def for_search(self, fpir: float, photos: int, people: int, own: Tail | None) -> Levels | None:
        """Return the thresholds at which `fpir` of strangers match anyone in a gallery, if the pairs support them.

        The evaluation's tail takes each photo for another chance of a false match. The gallery's `own` is of its very
        cameras and people, and moves the thresholds the further, the more people it has.
        """
        fmr, per_person = (-math.expm1(math.log1p(-fpir) / max(1, count)) for count in (photos, people))
        assert self.tail
        if self.tail.pairs * fmr + (own.pairs * per_person if own else 0) < _LEAST_EXPECTED:
            return None
        shift = (own.stretched_at(per_person) - self.tail.stretched_at(fmr)) * people / (people + _PEOPLE) if own else 0

        def moved(kind: Thresholds) -> Threshold:
            assert kind.tail
            score = math.tanh(kind.tail.stretched_at(fmr) + shift)
            return Threshold(score, fmr, float(np.interp(score, kind.genuine, np.linspace(0, 1, len(kind.genuine)))))

        return moved(self.one_eye or self), moved(self)


# The threshold for a score of one cosine, and that for a mean of two.
Levels = tuple[Threshold, Threshold]


def usual_point(names: Container[str]) -> str:
    """Return the name of the FMR of 0.1%, or where the pairs were too few for that, of 1% or the EER."""
    return next(name for name in ("0.001", "0.01", "eer") if name in names)


def level_for(levels: Levels, used: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return each pair's threshold, by how many of its eyes are `used`. With none, no score reaches it."""
    return np.asarray(np.array([2, levels[0].score, levels[1].score], np.float32)[used.sum(axis=-1)])


def deciding(kinds: Mapping[int, Thresholds]) -> dict[int, Thresholds]:
    """Return the kinds that come with a measure of quality. Without it, strangers in poor photos would pass."""
    return {cosines: each for cosines, each in kinds.items() if each.quality}


def by_cosines(stored: Thresholds | None, geometry: Geometry) -> dict[int, Thresholds]:
    """Return the thresholds for each kind of comparison, by the number of cosines in its score."""
    usual = 2 if geometry.crop == "eyes" else 1
    kinds = [replace(stored, others=()), *stored.others] if stored else []
    return {each.cosines or usual: replace(each, cosines=each.cosines or usual) for each in kinds}


def as_stored(kinds: Mapping[int, Thresholds]) -> Thresholds | None:
    """Join the kinds into one record, which leads with that for both eyes."""
    ordered = [kinds[cosines] for cosines in sorted(kinds, reverse=True)]
    return replace(ordered[0], others=tuple(ordered[1:]), format_version=FORMAT_VERSION) if ordered else None


def thresholds_path(model: Path) -> Path:
    """Return where a model's thresholds lie. An export often lies beside its model, under the same name."""
    return model.with_suffix(".onnx.thresholds.json" if model.suffix.lower() == ".onnx" else ".thresholds.json")


def thresholds_of(path: Path, model: Describer) -> dict[int, Thresholds]:
    """Return those beside a model's file, and for the other kinds of comparison those that an export carries."""
    beside = load_thresholds(path, model.fingerprint)
    return by_cosines(model.thresholds, model.card.geometry) | by_cosines(beside, model.card.geometry)


def load_thresholds(model: Path, fingerprint: str | None) -> Thresholds | None:
    """Read the file beside a model. Return None unless this very model has been evaluated."""
    if not thresholds_path(model).exists():
        return None
    thresholds = decode(thresholds_path(model).read_bytes(), Thresholds, FORMAT_VERSION, thresholds_path(model))
    if thresholds.format_version == 1:
        # It has these two only in its description.
        impostors = int(re.sub(r"\D", "", thresholds.measured_on.partition(" ")[0]) or 0)
        thresholds = replace(thresholds, impostors=impostors, unseen="training set" not in thresholds.measured_on)
    is_its_own = thresholds.model_checksum == sha256(model) and thresholds.model in (None, fingerprint)
    return thresholds if is_its_own else None
