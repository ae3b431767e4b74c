"""Descriptors that need no training: those that a face model gives for the band of both eyes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ocularshards.base.threads import map_ahead
from ocularshards.cropping.geometry import TEMPLATE, TEMPLATE_SIDE
from ocularshards.cropping.jpeg import Pixels
from ocularshards.inference.describer import Describer
from ocularshards.inference.descriptors import Floats, check_descriptors
from ocularshards.shards.format import Geometry

if TYPE_CHECKING:
    from ocularshards.shards.shardset import ShardSet

_GREY = 128


class EyeBand(Describer):
    """A face model that sees a face's eye crops where its template has the eyes, and grey elsewhere.

    Both crops of a face get the descriptor of their band. An image of one eye fills only its own half.
    """

    def __init__(self, model: Describer, geometry: Geometry):
        self._model, self.name = model, model.name
        self.card = replace(model.card, geometry=geometry, asymmetry=[])
        self.threads, self.batch = 1, 256
        self._size = model.card.geometry.size
        x, y, other_x = (each * self._size / TEMPLATE_SIDE for each in TEMPLATE[:3])
        self._side = round(geometry.size * (other_x - x) / geometry.eye_spacing)
        # The first row of both crops, and the first column of each.
        self._top, *self._lefts = (round(each - (self._side - 1) / 2) for each in (y, x, other_x))

    def forward(self, crops: Pixels) -> Floats:
        """Return the crops' pixels at the face model's scale, which `scan` puts together."""
        shrunk = [cv2.resize(each, (self._side, self._side), interpolation=cv2.INTER_AREA) for each in crops]
        return np.stack(shrunk, dtype=np.float32).reshape(len(crops), -1)

    def scan(self, shards: ShardSet, rows: NDArray[np.integer], **options: Any) -> Iterator[tuple[list[int], Floats]]:
        faces = np.arange(len(shards)) if shards.manifest.has_single_eyes else shards.column("face")
        is_left, counts = shards.column("side") == "left", np.bincount(faces)
        needed = np.flatnonzero(np.isin(faces, faces[rows]))
        place_of = dict(zip(rows.tolist(), range(len(rows)), strict=True))
        shrunk = super().scan(shards, needed, **options)

        def whole_faces() -> Iterator[list[dict[int, Floats]]]:
            waiting: dict[int, dict[int, Floats]] = {}
            for places, pixels in shrunk:
                whole = []
                for row, eye in zip(needed[places].tolist(), pixels, strict=True):
                    waiting.setdefault(faces[row], {})[row] = eye
                    if len(waiting[faces[row]]) == counts[faces[row]]:
                        whole.append(waiting.pop(faces[row]))
                yield from (whole[at : at + self._model.batch] for at in range(0, len(whole), self._model.batch))

        def work(part: list[dict[int, Floats]]) -> tuple[list[int], Floats]:
            bands = [self._band({bool(is_left[row]): eye for row, eye in face.items()}) for face in part]
            descriptors = check_descriptors(self._model.forward(np.stack(bands)), self.name)
            wanted = {place_of[row]: at for at, face in enumerate(part) for row in face if row in place_of}
            return list(wanted), descriptors[list(wanted.values())]

        return map_ahead(work, whole_faces(), self._model.threads)

    def _band(self, eyes: dict[bool, Floats]) -> Pixels:
        """Return the picture for a face's eyes, given by whether each is the left one, which is stored mirrored."""
        # A crop may reach past the picture, so it is drawn on a larger one.
        side = self._side
        picture = np.full((self._size + 2 * side, self._size + 2 * side, 3), _GREY, np.uint8)
        for is_left, pixels in sorted(eyes.items()):
            top, left = side + self._top, side + self._lefts[is_left]
            picture[top : top + side, left : left + side] = pixels.reshape(side, side, 3)[:, :: -1 if is_left else 1]
        return picture[side:-side, side:-side]
