"""The filters on a face's size and pose, applied to a table of landmarks."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.cropping.geometry import BOX, LANDMARKS, far_too_small, screen
from ocularshards.cropping.status import Status
from ocularshards.options import BuildOptions
from ocularshards.sources.readers.columns import has, matrix

# The stored `origin` of landmarks that only showed a face to be far too small. No crop is cut by them.
ROUGH = "glance"
_CHUNK = 1 << 17


@dataclass(frozen=True, slots=True)
class Filters:
    """The defaults keep every face."""

    min_eye_distance: float = 0.0
    max_nose_offset: float | None = None

    def under(self, options: BuildOptions) -> Filters:
        """With the limits that the user has set. Face crops, and --keep-all, have no others."""
        defaults = Filters() if options.keep_all or options.crop != "eyes" else self
        distance, offset = options.min_eye_distance, options.max_nose_offset
        if distance is None:
            distance = defaults.min_eye_distance
        if offset is None:
            offset = defaults.max_nose_offset
        return Filters(distance, None if offset == math.inf else offset)

    def statuses(self, faces: pa.Table) -> NDArray[np.uint8]:
        """A face with rough landmarks stays wanted, to be detected again, unless it is still far too small."""
        statuses = np.zeros(len(faces), np.uint8)
        for at in range(0, len(faces), _CHUNK):
            part = faces.slice(at, _CHUNK)
            landmarks = matrix(part, LANDMARKS[:6])
            statuses[at : at + _CHUNK] = screen(landmarks, self.min_eye_distance, self.max_nose_offset)
            rough = np.flatnonzero(are_rough(part))
            too_small = far_too_small(landmarks[rough], self.min_eye_distance)
            statuses[at + rough] = np.where(too_small, Status.too_small, Status.kept)
        return statuses


PAPER_FILTERS = Filters(50.0, 0.4)


def are_rough(table: pa.Table) -> NDArray[np.bool_]:
    """Which rows have rough landmarks, and no box to be cut by instead."""
    if "origin" not in table.column_names:
        return np.zeros(len(table), bool)
    return np.asarray(pc.is_in(table["origin"], pa.array([ROUGH])), np.bool_) & ~has(table, BOX[0])
