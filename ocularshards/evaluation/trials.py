"""Trials, the comparisons between crops that a protocol lists, and their scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.base.threads import map_ahead, usable_cores
from ocularshards.errors import OcularshardsError
from ocularshards.inference.descriptors import Floats, lengths
from ocularshards.shards.shardset import ShardSet

Rows = NDArray[np.int32]


@dataclass(frozen=True)
class Trials:
    """A trial's score is the mean over its comparisons: one for each eye, or a single one.

    `first` and `second` hold rows of the set's index, comparisons × trials, with -1 where a crop is missing.
    """

    subset: str
    first: Rows
    second: Rows
    genuine: NDArray[np.bool_]
    # The genuine and impostor trials that the protocol has when nothing is missing.
    expected: tuple[int, int]
    fold: int | None = None
    # Whether models are fused on it, and the report draws it.
    headline: bool = True
    # Each trial's fold, where an accuracy is cross-validated over those.
    folds: NDArray[np.integer] | None = None

    @cached_property
    def counts(self) -> tuple[int, int]:
        genuine = int(self.genuine.sum())
        return genuine, len(self.genuine) - genuine

    @property
    def name(self) -> str:
        return self.subset if self.fold is None else f"{self.subset}, fold {self.fold}"

    def keeping(self, mask: NDArray[np.bool_]) -> Trials:
        if mask.all():
            return self
        folds = None if self.folds is None else self.folds[mask]
        first, second = self.first[:, mask], self.second[:, mask]
        return replace(self, first=first, second=second, genuine=self.genuine[mask], folds=folds)

    def by_eye(self) -> list[Trials]:
        return [
            replace(self, first=one[None], second=other[None])
            for one, other in zip(self.first, self.second, strict=True)
        ]

    def among(self, available: NDArray[np.bool_]) -> Trials:
        """Return the trials without those that lack a crop, or a descriptor for one."""
        usable = np.append(available, False)
        return self.keeping((usable[self.first] & usable[self.second]).all(axis=0))


def make_trials(
    subset: str,
    first: Rows,
    second: Rows,
    genuine: NDArray[np.bool_],
    *,
    fold: int | None = None,
    headline: bool = True,
) -> Trials:
    """Return trials that are all that the protocol expects."""
    expected = int(genuine.sum()), int((~genuine).sum())
    first, second = first.astype(np.int32, copy=False), second.astype(np.int32, copy=False)
    return Trials(subset, first, second, genuine, expected, fold, headline)


@dataclass(frozen=True, slots=True)
class Protocol:
    name: str
    trials: list[Trials]
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Faces:
    """The faces of a set. `crops` is eyes × faces, and has a last column of -1 for a face that is not there.

    Where most faces have only one eye, each crop counts as a face.
    """

    crops: Rows
    sources: pa.ChunkedArray
    labels: Rows
    # Faces are compared only with those of the same number here: single eyes with eyes of their own side.
    sides: NDArray[np.integer]

    @classmethod
    def of(cls, shards: ShardSet) -> Faces:
        index = shards.index("face", "side", "source")
        _, firsts, face = np.unique(index["face"], return_index=True, return_inverse=True)
        if len(face) < 1.5 * len(firsts):
            sides = np.asarray(pc.index_in(index["side"], pc.unique(index["side"])))
            return cls(
                np.append(np.arange(len(face)), -1).astype(np.int32)[None], index["source"], shards.labels, sides
            )
        crops = np.full((2, len(firsts) + 1), -1, np.int32)
        crops[np.asarray(pc.equal(index["side"], "right")).astype(int), face] = np.arange(len(face))
        return cls(crops, index["source"].take(firsts), shards.labels[firsts], np.zeros(len(firsts), np.int8))

    def by_side(self) -> list[NDArray[np.integer]]:
        return [np.flatnonzero(self.sides == side) for side in np.unique(self.sides)]

    def trials(
        self, subset: str, first: NDArray[np.integer], second: NDArray[np.integer], genuine: NDArray[np.bool_]
    ) -> Trials:
        """Return trials of pairs of faces, each eye against the same eye."""
        return make_trials(subset, self.crops[:, first], self.crops[:, second], genuine)


def rows_needed(trials: Sequence[Trials], crops: int) -> NDArray[np.int64]:
    needed = np.zeros(crops + 1, bool)
    for part in trials:
        needed[part.first], needed[part.second] = True, True
    return np.flatnonzero(needed[:-1])


def scorable(trials: Trials, available: NDArray[np.bool_], shards: ShardSet) -> Trials:
    """Return the trials whose crops are all `available`, and refuse a list that gives no error rate."""
    complete = all(trials.counts)
    trials = trials.among(available)
    if complete and not all(trials.counts) and not available.all():
        raise OcularshardsError(
            f"The descriptors cover {available.sum():,} of the {len(available):,} crops of {shards.name}, "
            f"which leaves “{trials.name}” without pairs. A pair needs both eyes of both faces."
        )
    if not all(trials.counts):
        raise OcularshardsError(
            f"“{trials.name}” of {shards.name} has {trials.counts[0]:,} genuine and {trials.counts[1]:,} impostor "
            "pairs. An error rate needs both: two identities, and two faces of one."
        )
    return trials


def score_trials(
    trials: Trials, rows: NDArray[np.integer], descriptors: Floats, metrics: Sequence[Metric], device: str
) -> dict[Metric, Floats]:
    """Score trials. `descriptors` are those of the set's `rows`, which must include all that the trials name."""
    place = np.zeros(rows[-1] + 1, np.int32)
    place[rows] = np.arange(len(rows))
    scores = score_pairs(descriptors, place[trials.first].ravel(), place[trials.second].ravel(), metrics, device)
    return {metric: values.reshape(trials.first.shape).mean(axis=0) for metric, values in scores.items()}


def cosines_of(trials: Trials, rows: NDArray[np.integer], descriptors: Floats, device: str = "cpu") -> Floats:
    return score_trials(trials, rows, descriptors, ["cosine"], device)["cosine"]


def places_in(trials: Trials, other: Trials) -> NDArray[np.int32] | None:
    """Return where each trial is in another list, if that has them all in the same order.

    Its scores then serve for both.
    """
    if len(trials.first) != len(other.first) or trials.fold != other.fold:
        return None
    places: NDArray[np.int32] = _find_in_order(trials.first, trials.second, other.first, other.second)
    return places if len(places) == len(trials.genuine) else None


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _find_in_order(first: Rows, second: Rows, other_first: Rows, other_second: Rows) -> NDArray[np.int32]:
    """Return the places of as many trials as are found."""
    places, found = np.empty(first.shape[1], np.int32), 0
    for place in range(other_first.shape[1]):
        same = found < len(places)
        for eye in range(len(first)):
            same = same and first[eye, found] == other_first[eye, place]
            same = same and second[eye, found] == other_second[eye, place]
        if same:
            places[found] = place
            found += 1
    return places[:found]


Metric = Literal["cosine", "chi2"]
METRICS: tuple[Metric, ...] = ("cosine", "chi2")
# Makes 0/0 into 0, and is lost in rounding beside any value that matters.
_TINY = np.float32(1e-30)
_CACHED_BYTES = 256 << 10


def _product(a: Any, b: Any) -> Any:
    return a * b


def _chi2_term(a: Any, b: Any) -> Any:
    return (a - b) * (b - a) / (a + b + _TINY)


_FAST = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True}
_compiled_product, _compiled_chi2_term = numba.njit(**_FAST)(_product), numba.njit(**_FAST)(_chi2_term)


@numba.njit(cache=True, **_FAST)  # type: ignore[untyped-decorator]
def _sum_pairs(descriptors: Floats, first: Rows, second: Rows, order: NDArray[np.int64], out: Floats) -> None:
    """Sum the products, and where `out` has a second row χ² too, whose divisions leave time for those."""
    for pair in order:
        a, b, products, chi2 = descriptors[first[pair]], descriptors[second[pair]], np.float32(0), np.float32(0)
        if len(out) > 1:
            for at in range(len(a)):
                products += _compiled_product(a[at], b[at])
                chi2 += _compiled_chi2_term(a[at], b[at])
            out[1, pair] = chi2
        else:
            for at in range(len(a)):
                products += _compiled_product(a[at], b[at])
        out[0, pair] = products


def as_reported(scores: Floats, metric: Metric) -> Floats:
    """Return χ² as the distance that it is. Applied again, it gives the scores back."""
    return scores if metric == "cosine" else -scores


def metrics_for(descriptors: Floats) -> list[Metric]:
    """Return the metrics that apply. χ² means nothing on signed values, such as those of a margin head."""
    return list(METRICS) if descriptors.min() >= 0 else ["cosine"]


def score_pairs(
    descriptors: Floats, first: Rows, second: Rows, metrics: Sequence[Metric], device: str
) -> dict[Metric, Floats]:
    """Return the scores of rows `first[i]` and `second[i]`, for each i.

    `device` is "cpu", or torch's name for a GPU.
    """
    terms = [_product, _chi2_term] if "chi2" in metrics else [_product]
    if device == "cpu":
        sums = _on_cpu(descriptors, first, second, len(terms))
    else:
        sums = _on_gpu(descriptors, first, second, terms, device)
    norms = lengths(descriptors)
    sums[0] /= norms[first]
    sums[0] /= norms[second]
    return {metric: sums[METRICS.index(metric)] for metric in metrics}


def _on_cpu(descriptors: Floats, first: Rows, second: Rows, terms: int) -> Floats:
    order = _cache_order(first, second, len(descriptors), max(1, _CACHED_BYTES // descriptors[0].nbytes))
    out, descriptors = np.empty((terms, len(first)), np.float32), np.ascontiguousarray(descriptors)
    parts = np.array_split(order, 8 * usable_cores())
    list(map_ahead(lambda part: _sum_pairs(descriptors, first, second, part, out), parts, usable_cores()))
    return out


def _cache_order(first: Rows, second: Rows, rows: int, block: int) -> NDArray[np.int64]:
    """Return the pairs by blocks of their second rows, which stay in the cache while the first rows pass by."""
    # Rows with the same lowest partner tend to share their others too, so they go into one block.
    partners = np.full(rows, rows, first.dtype)
    np.minimum.at(partners, second, first)
    blocks = np.argsort(np.argsort(partners, kind="stable")) // block
    # NumPy sorts 16 bits in linear time. Numbers that wrap around only share a block.
    return np.argsort(blocks.astype(np.uint16)[second], kind="stable")


def _on_gpu(descriptors: Floats, first: Rows, second: Rows, terms: list[Callable[..., Any]], device: str) -> Floats:
    import torch

    table, left, right = (torch.tensor(array, device=device) for array in (descriptors, first, second))
    chunk = max(1, (1 << 25) // table.shape[1])
    pairs = ((table[a], table[b]) for a, b in zip(left.split(chunk), right.split(chunk), strict=True))
    return torch.cat([torch.stack([term(a, b).sum(1) for term in terms]) for a, b in pairs], dim=1).cpu().numpy()
