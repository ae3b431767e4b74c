"""Finding the one face that a photo is of, with as small an input to the network as will do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ocularshards.cropping.geometry import Affine, box_around
from ocularshards.cropping.networks import Network
from ocularshards.cropping.photo import Photo

# A small input finds the face, and a close-up of this size places its eyes: to 3% of their distance, as 640 px does.
SIDE = 128
_CLOSE_UP_COVER = 1.15
# The input's side, and how many times the photo's it covers. A face that fills the photo needs a margin to be seen.
_PASSES = ((64, 1.15), (SIDE, 2.0), (320, 1.0), (640, 1.0))


@dataclass(frozen=True, slots=True)
class Detection:
    landmarks: tuple[float, ...]
    score: float
    x: float
    y: float
    height: float

    def distance(self, x: float, y: float) -> float:
        return math.hypot(self.x - x, self.y - y)


def detect(network: Network, photo: Photo, hint: Sequence[float] | None, min_eye_distance: float) -> Detection | None:
    """The face nearest the landmarks `hint`, or without them the one nearest the centre.

    A face that is far too small for `min_eye_distance` keeps its first, rough landmarks.
    """
    x, y = (photo.width - 1) / 2, (photo.height - 1) / 2
    if hint is not None:
        left, top, width, height = box_around(hint)
        x, y = left + width / 2, top + height / 2
        if (face := _close_up(network, photo, x, y, height)) is not None:
            return face
    best = None
    for face in _whole_views(network, photo, x, y):
        if best is None or face.distance(x, y) < best.distance(x, y):
            best = face
        # Further off, it may be a bystander beside a face that only a larger input shows.
        if best.distance(x, y) < 0.6 * best.height:
            break
    if best is not None and math.dist(best.landmarks[:2], best.landmarks[2:4]) > 0.8 * min_eye_distance:
        return _close_up(network, photo, best.x, best.y, best.height) or best
    return best


def _whole_views(network: Network, photo: Photo, x: float, y: float) -> Iterator[Detection]:
    longest = max(photo.width, photo.height)
    for side, cover in _PASSES:
        if side > SIDE and side > 3 * longest:
            return
        middle = (photo.width - 1) / 2, (photo.height - 1) / 2
        shape = tuple(32 * math.ceil(side * length / longest / 32) for length in (photo.height, photo.width))
        if (face := _look(network, photo, middle, longest * cover, shape, (x, y))) is not None:
            yield face


def _close_up(network: Network, photo: Photo, x: float, y: float, height: float) -> Detection | None:
    extent = min(_CLOSE_UP_COVER * height, 4 * max(photo.width, photo.height))
    face = _look(network, photo, (x, y), extent, (SIDE, SIDE), (x, y))
    return face if face is not None and face.distance(x, y) < 0.5 * height else None


def _look(
    network: Network,
    photo: Photo,
    middle: tuple[float, float],
    extent: float,
    shape: tuple[int, ...],
    target: tuple[float, float],
) -> Detection | None:
    """The face nearest `target` in an input of `shape`, whose long side covers `extent` pixels around `middle`."""
    factor = extent / (min(network.fixed_shape) if network.fixed_shape else max(shape))
    height, width = network.fixed_shape or shape
    view = Affine.zoom(factor, middle[0] - factor * width / 2, middle[1] - factor * height / 2)
    found = network(photo.warp(view, width, height, exact=False))
    if not len(found.scores):
        return None
    # Detectors count from the outer corner of the first pixel.
    origin = np.array(view.at(-0.5, -0.5))
    nearest = np.linalg.norm(origin + found.centres * factor - target, axis=1).argmin()
    # Several anchors see one face. Their mean is steadier than the best of them.
    same = np.linalg.norm(found.centres - found.centres[nearest], axis=1) < 0.25 * found.heights[nearest]
    weights = found.scores * same / found.scores[same].sum()
    landmarks = np.tile(origin, 5) + weights @ found.landmarks * factor
    x, y = origin + weights @ found.centres * factor
    return Detection(
        tuple(landmarks.astype(np.float32).tolist()),
        float(found.scores[same].max()),
        x,
        y,
        float(weights @ found.heights) * factor,
    )
