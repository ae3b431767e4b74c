"""How recognisable a crop is to a model, judged by its descriptor alone.

A model gives all ruined crops of one kind much the same descriptor, which is why strangers match in poor photos. So a
crop's quality is its distance from the nearest of those (Deng et al., Harnessing Unrecognizable Faces).
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ocularshards.base.records import Record
from ocularshards.errors import UnusablePhoto
from ocularshards.inference.descriptors import Floats, unit_length

Mask = NDArray[np.bool_]
# The shares of clean photos that fall short of `least` and of `least_alone`, and of impostor pairs above `shared`.
_REFUSED, _REFUSED_ALONE, _DOUBTED = 0.01, 0.25, 0.1
# `raised` takes the decision from at most this share of the clean genuine pairs.
_LOST = 0.03
# A power above 1, because poor crops have more in common than their nearest ruin shows.
_CAUTION = 2.5


class Quality(Record, frozen=True):
    """One model's measure of quality, which is 1 for a usual crop of its evaluation and 0 for a ruin.

    A crop's *likeness* is its cosine with each ruin, or 0 where that is negative.
    """

    # The mean descriptor of each ruin, of unit length and in float16.
    ruins: tuple[bytes, ...]
    # The median distance of clean crops from their nearest ruin.
    usual: float
    # The least quality of a photo's worse eye, and that of an eye which is used without the other.
    least: float
    least_alone: float
    # How much likeness the photos of a pair may share before it counts against them.
    shared: float

    @classmethod
    def measure(cls, ruined: Sequence[Floats], first: Floats, second: Floats) -> Quality:
        """Measure it from the descriptors of each ruin, and those of clean impostor pairs, as pairs × eyes × values."""
        means = unit_length(np.stack([unit_length(each).mean(axis=0) for each in ruined]))
        raw = cls(tuple(each.astype("<f2").tobytes() for each in means), 1, 0, 0, 0)
        one, other = raw.likeness(first), raw.likeness(second)
        distances = raw.of(np.concatenate([one, other]))
        usual = max(float(np.median(distances)), 1e-9)
        # It is a little lower, so that rounding does not refuse the photo that sets it.
        least = 0.999 * float(np.quantile(distances.min(axis=1), _REFUSED, method="lower")) / usual
        alone = max(least, float(np.quantile(distances, _REFUSED_ALONE)) / usual)
        shared = float(np.quantile((one * other).max(axis=2).mean(axis=1), 1 - _DOUBTED))
        return cls(raw.ruins, usual, least, alone, shared)

    def sparing(self, first: Floats, second: Floats, scores: Floats, threshold: float) -> Quality:
        """Return it with `shared` high enough for these clean genuine pairs, which may all lie near a ruin."""
        shared = (self.likeness(first) * self.likeness(second)).max(axis=2).mean(axis=1)
        # This solves `raised` for the value at which each pair just passes. Where strangers share a photo, the
        # threshold may lie just above 1.
        least = 1 - (1 - shared) * (max(1 - threshold, 0) / np.maximum(1 - scores, 1e-9)) ** (1 / _CAUTION)
        enough = np.quantile(np.where(scores >= threshold, least, 0), 1 - _LOST, method="higher")
        return replace(self, shared=max(self.shared, float(enough)))

    @property
    def vectors(self) -> Floats:
        return np.stack([np.frombuffer(each, "<f2") for each in self.ruins], dtype=np.float32)

    def likeness(self, descriptors: Floats) -> Floats:
        units = unit_length(descriptors.reshape(-1, descriptors.shape[-1])).reshape(descriptors.shape)
        return np.asarray(np.maximum(units @ unit_length(self.vectors).T, 0))

    def of(self, likeness: Floats) -> Floats:
        """Return the quality of each crop."""
        return np.asarray((1 - likeness.max(axis=-1)) / self.usual)

    def usable(self, qualities: Floats, worst: Floats | None = None) -> Mask:
        """Return which crops may be used. The last axis holds a photo's, unless the `worst` of each one's is given."""
        worst = qualities.min(axis=-1, keepdims=True) if worst is None else worst
        return np.asarray((worst >= self.least) | (qualities >= self.least_alone))

    def check(self, descriptors: Floats, name: str) -> Mask:
        """Return which of a photo's crops may be used, and refuse the photo if none may."""
        qualities = self.of(self.likeness(descriptors))
        if not (usable := self.usable(qualities)).any():
            found, needed = np.floor(100 * qualities.min()) / 100, np.ceil(100 * self.least) / 100
            raise UnusablePhoto(
                f"Cannot use {name}: it is too poor to be recognised (quality {found:.2f}, where the model "
                f"needs {needed:.2f}). The eyes may be blurred, too small, badly lit or covered."
            )
        return usable

    def raised(self, thresholds: Floats, first: Floats, second: Floats, used: Mask) -> Floats:
        """Return the score that each pair needs, given its photos' likeness. Photos that are poor alike need more."""
        shared = np.clip(mean_of_used((first * second).max(axis=-1), used), self.shared, 1)
        return np.asarray(1 - (1 - thresholds) * ((1 - shared) / max(1 - self.shared, 1e-9)) ** _CAUTION)


def mean_of_used(values: Floats, used: Mask) -> Floats:
    """Return the mean along the last axis, which holds the eyes, or 0 where none is used."""
    return np.asarray((values * used).sum(axis=-1) / np.maximum(used.sum(axis=-1), 1), np.float32)
