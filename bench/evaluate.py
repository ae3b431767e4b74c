"""χ² over one fold of UFPR: 4.27M pairs of 2,048 values."""

from collections.abc import Iterator

import numpy as np

from bench.timing import OURS, Race, Settings, race
from ocularshards.evaluation.trials import Rows, score_pairs
from ocularshards.hardware.torch import choose_device
from ocularshards.inference.descriptors import Floats

_EYES, _IMAGES, _VALUES = 748, 15, 2048
# The fastest here: a chunk's temporaries stay in the cache.
_CHUNK = 32


def fold_pairs(eyes: int) -> tuple[Rows, Rows]:
    """Pair each eye's images with each other, and images of the same number across eyes."""
    images = np.arange(eyes * _IMAGES, dtype=np.int32).reshape(eyes, _IMAGES)
    within, across = np.triu_indices(_IMAGES, 1), np.triu_indices(eyes, 1)
    first, second = (np.append(images[:, within[side]], images[across[side]]) for side in (0, 1))
    return first, second


def by_numpy(descriptors: Floats, first: Rows, second: Rows) -> Floats:
    out = np.empty(len(first), np.float32)
    for start in range(0, len(first), _CHUNK):
        a, b = descriptors[first[start : start + _CHUNK]], descriptors[second[start : start + _CHUNK]]
        difference = a - b
        difference *= difference
        a += b
        a += np.float32(1e-30)
        difference /= a
        difference.sum(axis=1, out=out[start : start + _CHUNK])
    return out


def races(settings: Settings) -> Iterator[Race]:
    eyes, device = min(_EYES, settings.count // 30), choose_device("auto").type
    first, second = fold_pairs(eyes)
    descriptors = np.maximum(0, np.random.default_rng(0).standard_normal((eyes * _IMAGES, _VALUES), np.float32) + 1)
    sample = descriptors, first[::1000], second[::1000]
    # Which also compiles ours before it is timed.
    np.testing.assert_allclose(-score_pairs(*sample, ["chi2"], device)["chi2"], by_numpy(*sample), rtol=1e-4)
    contenders = {
        OURS: lambda: float(len(score_pairs(descriptors, first, second, ["chi2"], device)["chi2"])),
        "NumPy in chunks": lambda: float(len(by_numpy(descriptors, first, second))),
    }
    case = f"χ² of {len(first):,} pairs on the {'GPU' if device == 'cuda' else 'CPU'}"
    yield race("evaluate", case, "pairs/s", contenders, settings.repeats, warm_up=False)
