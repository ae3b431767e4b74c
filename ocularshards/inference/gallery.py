"""Descriptors of known photos, and the search for those that are nearest to a probe."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.files import StrPath, local_path
from ocularshards.errors import OcularshardsError
from ocularshards.inference.descriptors import SIDES, DescriptorFile, Floats, lengths


class Match(NamedTuple):
    # The photo's name in the gallery, and its cosine with the probe, averaged over the eyes.
    source: str
    score: float


class Gallery:
    """A file that `embed` wrote, for `Matcher.search`.

    Args:
        path: The Parquet file.
        in_memory: Keep its descriptors. Otherwise each search reads them again, a few at a time.
    """

    def __init__(self, path: StrPath, *, in_memory: bool = True):
        self.path = local_path(path)
        if not self.path.is_file():
            raise OcularshardsError(f"There is no gallery at {path}. `ocularshards embed` writes one.")
        self._stamp = _stamp(self.path)
        self.file = DescriptorFile(self.path)
        # The fingerprint of the model that wrote it, where the file says.
        self.model = self.file.provenance.model
        sources, self._sides = self.file.sources, self.file.sides
        if not len(sources):
            raise OcularshardsError(f"{path} has no descriptors.")
        if sources.null_count or (self._sides < 0).any():
            raise OcularshardsError(f"Each row of {path} needs a source, and a side that is one of {', '.join(SIDES)}.")
        encoded = pc.dictionary_encode(sources.combine_chunks())
        self._names: pa.Array = encoded.dictionary
        self._photos = np.asarray(encoded.indices)
        if (twice := np.bincount(self._photos * len(SIDES) + self._sides) > 1).any():
            photo, side = divmod(int(twice.argmax()), len(SIDES))
            raise OcularshardsError(f"{path} has two rows for {self._names[photo].as_py()}, side {SIDES[side]}.")
        self._kept = list(self._runs()) if in_memory else None

    def __len__(self) -> int:
        """The number of photos."""
        return len(self._names)

    def best(self, probe: Mapping[str, Floats], top: int) -> tuple[list[Match], int, int]:
        """The matches of a probe of unit length, how many photos it met, and the fewest cosines in any of their scores.

        An eye meets only those of its own side. One of unknown side was not mirrored, and so is like neither.
        """
        rows, eyes = np.nonzero(self._sides[:, None] == [SIDES.index(side) for side in probe])
        if not len(rows):
            present = " and ".join(SIDES[side] for side in np.unique(self._sides))
            raise OcularshardsError(
                f"The side of this photo is {' and '.join(probe)}, and {self.path} has only {present}. "
                "Give images of one eye their sides in both, or in neither."
            )
        cosines = self._cosines(np.array(list(probe.values())))[eyes, rows]
        counts = np.bincount(self._photos[rows])
        met = np.flatnonzero(counts)
        scores = np.bincount(self._photos[rows], cosines)[met] / counts[met]
        last = -min(top, len(met))
        best = np.flatnonzero(scores >= np.partition(scores, last)[last])
        best = best[np.argsort(-scores[best], kind="stable")[:top]]
        matches = list(map(Match, self._names.take(met[best]).to_pylist(), scores[best].tolist(), strict=True))
        return matches, len(met), int(counts[met].min())

    def _cosines(self, probe: Floats) -> Floats:
        """The probe's crops × the gallery's."""
        parts = []
        for values, norms in self._kept or self._runs():
            if values.shape[1] != probe.shape[1]:
                raise OcularshardsError(
                    f"{self.path} has descriptors of {values.shape[1]} values, and the model gives {probe.shape[1]}."
                )
            parts.append(probe @ values.T / norms)
        return np.concatenate(parts, axis=1)

    def _runs(self) -> Iterator[tuple[Floats, Floats]]:
        for values in self.file.runs():
            yield values, lengths(values)
        # The names were read first, and would now be those of other descriptors.
        if _stamp(self.path) != self._stamp:
            raise OcularshardsError(f"{self.path} has changed since it was opened. Open it again.")


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
