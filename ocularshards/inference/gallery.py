"""Descriptors of known photos, and the search for the people or photos that are nearest to a probe."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.base.files import StrPath, local_path
from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError
from ocularshards.inference.descriptors import SIDES, DescriptorFile, Floats, lengths
from ocularshards.inference.quality import Mask, Quality, mean_of_used
from ocularshards.inference.thresholds import Tail

# The enrolled people's scores against each other are taken from about this many photos, if they are of so many people.
_SAMPLE, _FEWEST_PEOPLE = 2000, 10


@dataclass(frozen=True, slots=True)
class Match:
    """A photo of a gallery. It unpacks as its name and its score."""

    source: str
    # Its cosine with the probe, averaged over the eyes that are usable in both.
    score: float
    # Whom it was enrolled as. A gallery that `embed` wrote does not say.
    identity: str | None = None
    # None where there is no threshold.
    passes: bool | None = None

    def __iter__(self) -> Iterator[str | float]:
        return iter((self.source, self.score))


class Survey(NamedTuple):
    """What one measure of quality makes of a gallery, whatever the probe."""

    likeness: Floats
    usable: Mask
    # Of one person's photo against another person's best, where there are people enough.
    tail: Tail | None


class Gallery:
    """A file that `enrol` or `embed` wrote, for `Matcher.search`. It does not follow later changes to the file.

    Args:
        path: The Parquet file.
        in_memory: Keep its descriptors. Otherwise each search reads them again, a few at a time.
    """

    def __init__(self, path: StrPath, *, in_memory: bool = True):
        self.path = local_path(path)
        if not self.path.is_file():
            raise OcularshardsError(f"There is no gallery at {path}. `ocularshards enrol` makes one.")
        self._stamp = _stamp(self.path)
        self.file = DescriptorFile(self.path)
        # The fingerprint of the model that wrote it, where the file says.
        self.model = self.file.provenance.model
        sources, sides, identities = self.file.sources, self.file.sides, self.file.identities
        if not len(sources) and identities is None:
            raise OcularshardsError(f"{path} has no descriptors.")
        if sources.null_count or (sides < 0).any() or (identities and identities.null_count):
            raise OcularshardsError(
                f"Each row of {path} needs a source, a side ({', '.join(SIDES)}), and an identity if any has one."
            )
        self._names, self._photos = _numbered(sources)
        # For each photo and side, its row or -1.
        self._rows = np.full((len(self), len(SIDES)), -1, np.int32)
        self._rows[self._photos, sides] = np.arange(len(sides))
        if len(twice := np.flatnonzero(self._rows[self._photos, sides] != np.arange(len(sides)))):
            raise OcularshardsError(f"{path} has two rows for {sources[twice[0]]}, side {SIDES[sides[twice[0]]]}.")
        # The names of the people, and for each photo its person. Without names, each photo counts as a person.
        self._identities, self.people = None, np.arange(len(self), dtype=np.int32)
        if identities is not None:
            self._identities, self.people[self._photos] = _numbered(identities)
        self._surveys: dict[Quality, Survey] = {}
        self._kept = list(self._runs()) if in_memory else None

    def __len__(self) -> int:
        """Return the number of photos."""
        return len(self._names)

    def rows_for(self, sides: list[str]) -> NDArray[np.int32]:
        """Return each photo's row for each of a probe's sides, or -1.

        An eye meets only those of its own side. One of unknown side was not mirrored, and so is like neither.
        """
        rows = self._rows[:, [SIDES.index(side) for side in sides]]
        if len(rows) and (rows < 0).all():
            present = " and ".join(SIDES[side] for side in np.unique(self.file.sides))
            raise OcularshardsError(
                f"The side of this photo is {' and '.join(sides)}, and {self.path} has only {present}. "
                "Give images of one eye their sides in both, or in neither."
            )
        return rows

    def cosines(self, probe: Floats, quality: Quality | None) -> tuple[Floats, Survey | None]:
        """Return the cosines of each row with each of a probe's crops, and the survey, from one pass over the rows."""
        survey = self._surveys.get(quality) if quality else None
        if quality is None or survey:
            return self._pass(probe, np.zeros(len(self._photos), bool))[0], survey
        sample = self._sample()
        cosines, values = self._pass(np.concatenate([probe, quality.vectors]), np.isin(self._photos, sample))
        likeness = np.maximum(cosines[:, len(probe) :], 0)
        qualities, worst = quality.of(likeness), np.full(len(self), np.inf, np.float32)
        np.minimum.at(worst, self._photos, qualities)
        usable = quality.usable(qualities, worst[self._photos])
        if poor := len(self) - len(np.unique(self._photos[usable])):
            log.warning(
                "%s photo(s) of %s are too poor to be recognised, and are not searched.", f"{poor:,}", self.path
            )
        self._surveys[quality] = Survey(likeness, usable, self._tail(sample, values, usable))
        return cosines[:, : len(probe)], self._surveys[quality]

    def best(self, photos: NDArray[np.intp], scores: Floats, passes: Mask | None, top: int) -> list[Match]:
        """Return the best of these photos for each of the `top` best people. Those that pass come first."""
        ranks = scores.astype(np.float64) + (0 if passes is None else 4 * passes)
        best = np.full(len(self), -np.inf)
        np.maximum.at(best, self.people[photos], ranks)
        last = np.partition(best, -top)[-top] if top < len(best) else -np.inf
        places = np.flatnonzero((ranks == best[self.people[photos]]) & (ranks >= last))
        places = places[np.unique(self.people[photos[places]], return_index=True)[1]]
        return [
            Match(
                self._names[photos[at]].as_py(),
                float(scores[at]),
                self._identities[self.people[photos[at]]].as_py() if self._identities else None,
                None if passes is None else bool(passes[at]),
            )
            for at in places[np.argsort(-ranks[places], kind="stable")[:top]]
        ]

    def _sample(self) -> NDArray[np.intp]:
        """Return all photos of some of the people, person by person."""
        if self._identities is None or len(self._identities) < _FEWEST_PEOPLE:
            return np.empty(0, np.intp)
        order = np.random.default_rng(0).permutation(len(self._identities))
        chosen = order[: np.searchsorted(np.bincount(self.people)[order].cumsum(), _SAMPLE, "right")]
        photos = np.flatnonzero(np.isin(self.people, chosen))
        return photos[np.argsort(self.people[photos], kind="stable")]

    def _tail(self, sample: NDArray[np.intp], values: Floats, usable: Mask) -> Tail | None:
        """Fit the scores of a sample's photos against its other people. `values` are those of its rows, in order."""
        rows = self._rows[sample]
        places, present = np.searchsorted(np.sort(rows[rows >= 0]), rows), rows >= 0
        whole = (usable[rows] == present).all(axis=1, where=present)
        people, starts, own = np.unique(self.people[sample[whole]], return_index=True, return_inverse=True)
        if len(people) < _FEWEST_PEOPLE:
            return None
        sides = present[whole].any(axis=0)
        eyes, present = values[places[whole][:, sides]].swapaxes(0, 1), present[whole][:, sides]
        both = present[:, None] & present
        scores = np.where(both.any(axis=2), mean_of_used(np.dstack([each @ each.T for each in eyes]), both), -np.inf)
        best = np.maximum.reduceat(scores, starts, axis=1)
        impostor = np.sort(best[(own[:, None] != np.arange(len(people))) & np.isfinite(best)])
        return Tail.fit(impostor) if len(impostor) >= _FEWEST_PEOPLE**2 // 2 else None

    def _pass(self, vectors: Floats, wanted: Mask) -> tuple[Floats, Floats]:
        """Return each row's cosine with each of the `vectors`, and the `wanted` rows at unit length."""
        cosines, start = np.empty((len(wanted), len(vectors)), np.float32), 0
        kept, columns = [vectors[:0]], np.ascontiguousarray(vectors.T)
        for values, norms in self._kept or self._runs():
            if values.shape[1] != vectors.shape[1]:
                raise OcularshardsError(
                    f"{self.path} has descriptors of {values.shape[1]} values, and the model gives {vectors.shape[1]}."
                )
            part = slice(start, start := start + len(values))
            cosines[part] = values @ columns / norms
            if (own := wanted[part]).any():
                kept.append(values[own] / norms[own])
        return cosines, np.concatenate(kept)

    def _runs(self) -> Iterator[tuple[Floats, Floats]]:
        for values in self.file.runs():
            self._check_unchanged()
            yield values, lengths(values)[:, None]
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        """Refuse a file that has been replaced. The names were read first, and would be those of other descriptors."""
        if _stamp(self.path) != self._stamp:
            raise OcularshardsError(f"{self.path} has changed since it was opened. Open it again.")


def _numbered(names: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """Return the distinct names, and each name's place among them."""
    encoded = pc.dictionary_encode(names.combine_chunks())
    return encoded.dictionary, np.asarray(encoded.indices)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
