"""Error rates of verification. A higher score means more alike, and a pair is accepted at or above a threshold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
        """At the most lenient threshold whose FMR is no higher."""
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
    """In percent."""
    found = {"eer": roc.eers, "auc": roc.auc} | {fnmr_name(fmr): roc.fnmr_at(fmr) for fmr in measurable(impostors)}
    return {name: 100 * value for name, value in found.items()}


def sorted_scores(
    scores: NDArray[np.float32], genuine: NDArray[np.bool_]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    return np.sort(scores[genuine]), np.sort(scores[~genuine])


def threshold_at(impostor: NDArray[np.float32], fmr: float) -> float:
    """The lowest threshold that no more than `fmr` of the sorted impostor scores reach."""
    return float(np.nextafter(impostor[len(impostor) - 1 - int(fmr * len(impostor) + 1e-9)], np.float32(np.inf)))


def fold_accuracies(scores: NDArray[np.float32], genuine: NDArray[np.bool_], folds: NDArray[np.integer]) -> list[float]:
    """In percent. Each fold is scored at the threshold that is right most often on the others, as LFW prescribes."""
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
