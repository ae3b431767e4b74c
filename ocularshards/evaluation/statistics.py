"""Error rates of verification, and their intervals. A pair is accepted at or above a threshold.

Intervals come from resampling subjects, because pairs that share one are not independent.
"""

from dataclasses import dataclass
from functools import partial

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ocularshards.base.threads import map_ahead, usable_cores
from ocularshards.evaluation.trials import Trials
from ocularshards.inference.descriptors import Floats

FMRS = (1e-2, 1e-3, 1e-4)
# An FMR is reported where it stands for at least this many false matches.
_LEAST_ERRORS = 10


@dataclass(frozen=True, slots=True)
class Roc:
    """Corners of the ROC, from accepting nothing to accepting all. Tied scores are joined by a straight line.

    The corners run along the last axis, so this can hold many curves.
    """

    fmr: NDArray[np.float64]
    fnmr: NDArray[np.float64]

    @classmethod
    def of_sorted(cls, genuine: NDArray[np.floating], impostor: NDArray[np.floating]) -> Roc:
        # Between two genuine scores the curve is level, so its corners lie just above and at each of them.
        levels = np.unique(genuine)

        def below(scores: NDArray[np.floating]) -> NDArray[np.float64]:
            counts = np.stack(
                [np.searchsorted(scores, levels, "left"), np.searchsorted(scores, levels, "right")], axis=1
            )
            return np.concatenate([[0], counts.ravel(), [len(scores)]], dtype=np.float64)[::-1] / len(scores)

        return cls(1 - below(impostor), below(genuine))

    @property
    def eer(self) -> float:
        return float(self.eers)

    @property
    def eers(self) -> NDArray[np.float64]:
        """Where each curve crosses FMR = FNMR."""
        after = np.argmax(self.fmr >= self.fnmr, axis=-1)
        fmr, fnmr = ((_at(rate, after - 1), _at(rate, after)) for rate in (self.fmr, self.fnmr))
        gaps = fmr[0] - fnmr[0], fmr[1] - fnmr[1]
        return fmr[0] - gaps[0] / (gaps[1] - gaps[0]) * (fmr[1] - fmr[0])

    @property
    def auc(self) -> NDArray[np.float64]:
        return np.asarray(np.trapezoid(1 - self.fnmr, self.fmr))

    def fnmr_at(self, fmr: float) -> NDArray[np.float64]:
        """Return the FNMR at the most lenient threshold whose FMR is no higher."""
        return _at(self.fnmr, np.count_nonzero(self.fmr <= fmr * (1 + 1e-9), axis=-1) - 1)


def _at(curves: NDArray[np.float64], corners: ArrayLike) -> NDArray[np.float64]:
    return np.take_along_axis(curves, np.asarray(corners)[..., None], -1)[..., 0]


def measurable(impostors: int) -> list[float]:
    return [fmr for fmr in FMRS if impostors * fmr >= _LEAST_ERRORS]


def fnmr_name(fmr: float) -> str:
    return f"fnmr_at_{fmr:.0e}".replace("e-0", "e-")


def rates(roc: Roc, impostors: int) -> dict[str, float]:
    return {name: float(value) for name, value in rates_of_each(roc, impostors).items()}


def rates_of_each(roc: Roc, impostors: int) -> dict[str, NDArray[np.float64]]:
    """Return the rates of each curve, in percent."""
    found = {"eer": roc.eers, "auc": roc.auc} | {fnmr_name(fmr): roc.fnmr_at(fmr) for fmr in measurable(impostors)}
    return {name: 100 * value for name, value in found.items()}


def sorted_scores(
    scores: NDArray[np.float32], genuine: NDArray[np.bool_]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    return np.sort(scores[genuine]), np.sort(scores[~genuine])


def eer_of(scores: NDArray[np.float32], genuine: NDArray[np.bool_]) -> float:
    """Return the EER in percent."""
    return 100 * Roc.of_sorted(*sorted_scores(scores, genuine)).eer


def operating_points(genuine: Floats, impostor: Floats, pairs: int) -> dict[str, float]:
    """Return by name the thresholds for sorted scores: at the EER, and at each FMR that so many `pairs` suffice for."""
    at_eer = min(Roc.of_sorted(genuine, impostor).eer, 1 - 1 / len(impostor))
    fmrs = {"eer": at_eer} | {f"{fmr:g}": fmr for fmr in measurable(pairs)}
    return {name: threshold_at(impostor, fmr) for name, fmr in fmrs.items()}


def threshold_at(impostor: NDArray[np.float32], fmr: float) -> float:
    """Return the lowest threshold that no more than `fmr` of the sorted impostor scores reach."""
    return float(np.nextafter(impostor[len(impostor) - 1 - int(fmr * len(impostor) + 1e-9)], np.float32(np.inf)))


def fold_accuracies(scores: NDArray[np.float32], genuine: NDArray[np.bool_], folds: NDArray[np.integer]) -> list[float]:
    """Return each fold's accuracy in percent, at the threshold that is best on the others, as LFW prescribes."""
    order = np.argsort(scores, kind="stable")
    scores, genuine, folds = scores[order].astype(np.float64), genuine[order], folds[order]
    accuracies = []
    for fold in np.unique(folds):
        own = folds == fold
        others = np.concatenate([[-np.inf], scores[~own], [np.inf]])
        # What rejecting the lowest k of the others gains, for each k that parts no equal scores.
        gains = np.append(0, np.where(genuine[~own], -1, 1).cumsum())
        best = np.argmax(np.where(others[1:] > others[:-1], gains, -np.inf))
        threshold = (others[best] + others[best + 1]) / 2
        accuracies.append(100 * float(np.mean((scores[own] >= threshold) == genuine[own])))
    return accuracies


Resampled = dict[str, NDArray[np.float64]]
Integers = NDArray[np.int32]
# The two subjects of each pair.
Subjects = NDArray[np.uint32]
_LEVELS = 1024
_EDGES = 2 * _LEVELS
# The resamples and the pairs in one thread's task.
_CHUNK, _PAIRS = 128, 1 << 19


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _find_bins(scores: Floats, genuine: NDArray[np.bool_], edges: Floats, out: NDArray[np.uint16]) -> None:
    """Write twice the number of edges at or below each score, and one more for a genuine pair.

    NumPy's search mispredicts a branch at each step. This one has none, and needs `_EDGES` edges.
    """
    for pair in range(len(scores)):
        score, below, step = scores[pair], np.uint64(0), np.uint64(_EDGES // 2)
        while step:
            below += step * np.uint64(edges[below + step - np.uint64(1)] <= score)
            step >>= np.uint64(1)
        out[pair] = 2 * (below + np.uint64(edges[below] <= score)) + genuine[pair]


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _by_bin(bins: NDArray[np.uint16], subjects: Subjects, starts: NDArray[np.int64]) -> Subjects:
    """Sort the subjects by their bins, by counting."""
    places, out = starts.copy(), np.empty_like(subjects)
    for pair in range(len(bins)):
        place = places[bins[pair]]
        out[place, 0], out[place, 1] = subjects[pair, 0], subjects[pair, 1]
        places[bins[pair]] = place + 1
    return out


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _count(subjects: Subjects, starts: NDArray[np.int64], weights: NDArray[np.uint16]) -> NDArray[np.int64]:
    """Return for each bin and resample the sum over its pairs of the product of their subjects' weights.

    The sums are made in 16 bits, of which a vector holds the most, for as many pairs as cannot overflow them.
    """
    out, sums = np.zeros((len(starts) - 1, _CHUNK), np.int64), np.empty(_CHUNK, np.uint16)
    run = 65_535 // np.int64(weights.max()) ** 2
    for number in range(len(out)):
        for start in range(starts[number], starts[number + 1], run):
            sums[:] = 0
            for pair in range(start, min(start + run, starts[number + 1])):
                first, second = subjects[pair, 0], subjects[pair, 1]
                for at in range(_CHUNK):
                    sums[at] += weights[first, at] * weights[second, at]
            out[number] += sums
    return out


class Bootstrap:
    """The same draws of subjects for every model, so that their results are paired."""

    def __init__(self, trials: Trials, labels: Integers, resamples: int, seed: int):
        self._trials, self._resamples, self._seed = trials, resamples, [seed, trials.fold or 0]
        first, second = labels[trials.first[0]], labels[trials.second[0]]
        present = np.zeros(labels.max() + 1, bool)
        present[first], present[second] = True, True
        number, self.subjects = np.cumsum(present, dtype=np.uint32) - np.uint32(1), int(present.sum())
        # A pair counts as often as its subject is drawn, or as the product of that for its two subjects. So a pair of
        # one subject gets a stand-in for its second, who is always drawn once.
        self._subjects = np.stack([number[first], np.where(first == second, self.subjects, number[second])], axis=1)

    def __call__(self, scores: Floats) -> Resampled:
        """Return each rate in each resample; NaN where one has no genuine or no impostor pair."""
        if not self._resamples:
            return {}
        genuine = np.sort(scores[self._trials.genuine])
        # The curve is taken at quantiles of the genuine scores, closest together where the rates are read.
        levels = np.unique(genuine[(np.linspace(0, 1, _LEVELS) ** 2 * (len(genuine) - 1)).round().astype(int)])
        edges = np.full(_EDGES, np.inf, np.float32)
        edges[: 2 * len(levels)] = np.stack([levels, np.nextafter(levels, np.float32(np.inf))], axis=1).ravel()
        bins = np.empty(len(scores), np.uint16)

        def find_bins(part: slice) -> NDArray[np.int64]:
            _find_bins(scores[part], self._trials.genuine[part], edges, bins[part])
            return np.bincount(bins[part], minlength=4 * len(levels) + 2)

        parts = [slice(start, start + _PAIRS) for start in range(0, len(scores), _PAIRS)]
        starts = np.append(0, np.sum(list(map_ahead(find_bins, parts)), axis=0).cumsum())
        resample = partial(self._chunk, _by_bin(bins, self._subjects, starts), starts)
        chunks = list(map_ahead(resample, range(0, self._resamples, _CHUNK), usable_cores()))
        found = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        return {} if np.isnan(found["eer"]).all() else found

    def eer_interval(self, scores: Floats) -> list[float] | None:
        return interval(self(scores).get("eer", np.empty(0)))

    def _chunk(self, subjects: Subjects, starts: NDArray[np.int64], start: int) -> Resampled:
        size, rng = min(_CHUNK, self._resamples - start), np.random.default_rng([*self._seed, start])
        weights = np.ones((self.subjects + 1, _CHUNK), np.uint16)
        weights[:-1, :size] = rng.multinomial(self.subjects, np.full(self.subjects, 1 / self.subjects), size).T
        counts = _count(subjects, starts, weights).reshape(-1, 2, _CHUNK)
        # Impostor and genuine × resamples × thresholds, from the highest.
        accepted = np.zeros((2, size, len(counts) + 1))
        np.cumsum(counts[::-1, :, :size].transpose(1, 2, 0), axis=2, out=accepted[..., 1:])
        has_both = accepted[..., -1].all(axis=0)
        with np.errstate(all="ignore"):
            impostor, genuine = accepted / accepted[..., -1:]
            found = rates_of_each(Roc(impostor, 1 - genuine), self._trials.counts[1])
        return {name: np.where(has_both, values, np.nan) for name, values in found.items()}


def interval(values: NDArray[np.float64]) -> list[float] | None:
    """Return the middle 95%."""
    values = values[~np.isnan(values)]
    return list(np.percentile(values, [2.5, 97.5]).tolist()) if len(values) else None
