"""Error rates under resampling of the subjects.

Pairs that share a subject are not independent, so pairs will not do.
"""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numpy.typing import NDArray

from ocularshards.evaluation.metrics import Roc, rates
from ocularshards.evaluation.trials import Trials
from ocularshards.machine import usable_cores

Resampled = dict[str, NDArray[np.float64]]
Integers = NDArray[np.int32]
_LEVELS = 1024
_CHUNK = 128


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _count(bins: Integers, first: Integers, second: Integers, weights: Integers, out: Integers) -> None:
    """A pair counts as often as its subject is drawn, or as the product of that for its two subjects."""
    for pair in range(len(bins)):
        row, a, b = out[bins[pair]], weights[first[pair]], weights[second[pair]]
        if first[pair] == second[pair]:
            for at in range(len(row)):
                row[at] += a[at]
        else:
            for at in range(len(row)):
                row[at] += a[at] * b[at]


class Bootstrap:
    """The same draws of subjects for every model, so that their results are paired."""

    def __init__(self, trials: Trials, labels: Integers, resamples: int, seed: int):
        self._trials, self._resamples, self._seed = trials, resamples, [seed, trials.fold or 0]
        first, second = labels[trials.first[0]], labels[trials.second[0]]
        present = np.zeros(labels.max() + 1, bool)
        present[first], present[second] = True, True
        number = np.cumsum(present, dtype=np.int32) - 1
        self.subjects, self._first, self._second = int(present.sum()), number[first], number[second]

    def __call__(self, scores: NDArray[np.float32]) -> Resampled:
        """Each rate in each resample; NaN where one has no genuine or no impostor pair."""
        genuine = np.sort(scores[self._trials.genuine])
        # The curve is taken at quantiles of the genuine scores, closest together where the rates are read.
        levels = np.unique(genuine[(np.linspace(0, 1, _LEVELS) ** 2 * (len(genuine) - 1)).round().astype(int)])
        edges = np.stack([levels, np.nextafter(levels, np.float32(np.inf))], axis=1).ravel()
        bins = (np.searchsorted(edges, scores, "right") * 2 + self._trials.genuine).astype(np.int32)
        with ThreadPoolExecutor(usable_cores()) as threads:
            chunks = threads.map(
                lambda start: self._chunk(bins, len(edges) + 1, start), range(0, self._resamples, _CHUNK)
            )
            found = [each for chunk in chunks for each in chunk]
        return {name: np.array([each.get(name, np.nan) for each in found]) for name in max(found, key=len, default={})}

    def _chunk(self, bins: Integers, count: int, start: int) -> list[dict[str, float]]:
        size, rng = min(_CHUNK, self._resamples - start), np.random.default_rng([*self._seed, start])
        weights = rng.multinomial(self.subjects, np.full(self.subjects, 1 / self.subjects), size)
        counts = np.zeros((2 * count, size), np.int32)
        _count(bins, self._first, self._second, np.ascontiguousarray(weights.T, np.int32), counts)
        accepted = np.pad(counts.reshape(count, 2, size)[::-1].cumsum(axis=0), ((1, 0), (0, 0), (0, 0)))
        return [
            rates(Roc(impostor / impostor[-1], 1 - genuine / genuine[-1]), self._trials.counts[1])
            if impostor[-1] and genuine[-1]
            else {}
            for impostor, genuine in accepted.transpose(2, 1, 0)
        ]


def interval(values: NDArray[np.float64]) -> list[float] | None:
    """The middle 95%."""
    values = values[~np.isnan(values)]
    return list(np.percentile(values, [2.5, 97.5]).tolist()) if len(values) else None
