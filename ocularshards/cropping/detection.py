"""Finding the one face that a photo is of, with as small an input to the network as will do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ocularshards.cropping.geometry import ROUGH_SHARE, Affine, box_around
from ocularshards.cropping.graphs import Shape
from ocularshards.cropping.networks import CLOSE_UP, GLANCE, Network
from ocularshards.cropping.photo import Photo

# A glance finds the face, and a close-up places its eyes: to 3% of their distance, as 640 px does.
SIDE = max(CLOSE_UP)
_CLOSE_UP_COVER = 1.15
# If a glance fails: an input's side, and how many times the photo's it covers. A tight face needs a margin to be seen.
_FURTHER_VIEWS = ((SIDE, 2.0), (320, 1.0), (640, 1.0))
_THRESHOLD = 0.5


@dataclass(frozen=True, slots=True)
class Detection:
    landmarks: tuple[float, ...]
    score: float
    centre: complex
    height: float


def detect(network: Network, photo: Photo, hint: Sequence[float] | None, min_eye_distance: float) -> Detection | None:
    """The face nearest the landmarks `hint`, or without them the one nearest the centre.

    A face that is far too small for `min_eye_distance` keeps its first, rough landmarks.
    """

    def tiny(landmarks: Sequence[float]) -> bool:
        return math.dist(landmarks[:2], landmarks[2:4]) < ROUGH_SHARE * min_eye_distance

    target = _middle(photo)
    if hint is not None:
        left, top, width, height = box_around(hint)
        target = complex(left + width / 2, top + height / 2)
        if tiny(hint) and (face := _around(network, photo, target, height, GLANCE)) and tiny(face.landmarks):
            return face
        if face := _around(network, photo, target, height, CLOSE_UP):
            return face
    best = None
    for face in _whole_views(network, photo, target):
        if best is not None and abs(face.centre - target) >= abs(best.centre - target):
            continue
        # A faint face counts only where its close-up is clear.
        if face.score < _THRESHOLD or not tiny(face.landmarks):
            face = _around(network, photo, face.centre, face.height, CLOSE_UP) or face
        if face.score >= _THRESHOLD:
            best = face
            # Further off, it may be a bystander beside a face that only a larger input shows.
            if abs(best.centre - target) < 0.6 * best.height:
                break
    return best


def _middle(photo: Photo) -> complex:
    return complex(photo.width - 1, photo.height - 1) / 2


def _whole_views(network: Network, photo: Photo, target: complex) -> Iterator[Detection]:
    longest = max(photo.width, photo.height)
    if face := _look(network, photo, _middle(photo), longest, GLANCE, target):
        yield face
    for side, cover in _FURTHER_VIEWS:
        if side > SIDE and side > 3 * longest:
            return
        shape = (side * photo.height // longest, side * photo.width // longest)
        if face := _look(network, photo, _middle(photo), longest * cover, shape, target):
            yield face


def _around(network: Network, photo: Photo, centre: complex, height: float, shape: Shape) -> Detection | None:
    """The face of about this centre and height, seen so that it fills the input."""
    extent = min(_CLOSE_UP_COVER * height, 4 * max(photo.width, photo.height))
    face = _look(network, photo, centre, extent, shape, centre, large=shape == CLOSE_UP)
    return face if face and face.score >= _THRESHOLD and abs(face.centre - centre) < 0.5 * height else None


def _look(
    network: Network,
    photo: Photo,
    middle: complex,
    extent: float,
    shape: Shape,
    target: complex,
    *,
    large: bool = False,
) -> Detection | None:
    """The face nearest `target` in an input of `shape`, whose long side covers `extent` pixels around `middle`."""
    factor = extent / (min(network.fixed_shape) if network.fixed_shape else max(shape))
    height, width = network.fixed_shape or (network.step * max(1, math.ceil(side / network.step)) for side in shape)
    # Detectors count from the outer corner of the first pixel.
    corner = middle - factor * complex(width, height) / 2
    found = network(photo.warp(Affine.zoom(factor, corner.real, corner.imag), width, height, exact=False), large=large)
    if not len(found.scores):
        return None
    nearest = abs(found.centres - (target - corner) / factor).argmin()
    # Several anchors see one face. Their mean is steadier than the best of them.
    scores = found.scores * (abs(found.centres - found.centres[nearest]) < 0.25 * found.heights[nearest])
    weights = scores * (factor / scores.sum())
    return Detection(
        tuple((found.landmarks @ weights + corner).astype(np.complex64).view(np.float32).tolist()),
        float(scores.max()),
        complex(found.centres @ weights) + corner,
        float(found.heights @ weights),
    )
