"""What a protocol gives: lists of comparisons between the crops of a set."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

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

    @cached_property
    def counts(self) -> tuple[int, int]:
        genuine = int(self.genuine.sum())
        return genuine, len(self.genuine) - genuine

    @property
    def name(self) -> str:
        return self.subset if self.fold is None else f"{self.subset}, fold {self.fold}"

    def keeping(self, mask: NDArray[np.bool_]) -> "Trials":
        if mask.all():
            return self
        return Trials(
            self.subset,
            self.first[:, mask],
            self.second[:, mask],
            self.genuine[mask],
            self.expected,
            self.fold,
            self.headline,
        )

    def among(self, available: NDArray[np.bool_]) -> "Trials":
        """Without the trials that lack a crop, or a descriptor for one."""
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
    """Trials that are all that the protocol expects."""
    expected = int(genuine.sum()), int((~genuine).sum())
    return Trials(
        subset,
        first.astype(np.int32, copy=False),
        second.astype(np.int32, copy=False),
        genuine,
        expected,
        fold,
        headline,
    )


@dataclass(frozen=True, slots=True)
class Protocol:
    name: str
    trials: list[Trials]
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Faces:
    """The faces of a set. `crops` is sides × faces, and has a last column of -1 for a face that is not there."""

    crops: Rows
    sources: pa.ChunkedArray
    labels: Rows

    @classmethod
    def of(cls, shards: ShardSet) -> "Faces":
        index = shards.index("face", "side", "source")
        _, firsts, face = np.unique(index["face"], return_index=True, return_inverse=True)
        crops = np.full((1 if shards.manifest.options.crop == "face" else 2, len(firsts) + 1), -1, np.int32)
        crops[np.asarray(pc.equal(index["side"], "right")).astype(int), face] = np.arange(len(face))
        return cls(crops, index["source"].take(firsts), shards.labels[firsts])

    def trials(
        self, subset: str, first: NDArray[np.integer], second: NDArray[np.integer], genuine: NDArray[np.bool_]
    ) -> Trials:
        """Pairs of faces, each eye against the same eye."""
        return make_trials(subset, self.crops[:, first], self.crops[:, second], genuine)
