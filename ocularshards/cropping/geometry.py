"""Alignment and filters as pure functions. Pixel centres lie on whole coordinates.

Landmarks are ten numbers: x and y of the eye on the left of the photo, the other eye, the nose and the mouth's corners.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ocularshards.cropping.status import Status

LANDMARKS = tuple(f"p{point}{axis}" for point in range(1, 6) for axis in "xy")
BOX = ("x", "y", "w", "h")
# Under this share of the least eye distance, the detector leaves a face's landmarks rough: about 10% off, not 3%.
ROUGH_SHARE = 0.8
# Where insightface's face models expect the landmarks, in a picture of this side.
TEMPLATE_SIDE = 112
TEMPLATE = (38.2946, 51.6963, 73.5318, 51.5014, 56.0252, 71.7366, 41.5493, 92.3655, 70.7299, 92.2041)


class Affine(NamedTuple):
    """The map from (x, y) to (a·x + b·y + c, d·x + e·y + f)."""

    a: float
    b: float
    c: float
    d: float
    e: float
    f: float

    @classmethod
    def zoom(cls, factor: float, left: float = -0.5, top: float = -0.5) -> Affine:
        """Return the map that magnifies by `factor`, and takes the first pixel's outer corner to (`left`, `top`)."""
        return cls(factor, 0, left + factor / 2, 0, factor, top + factor / 2)

    @classmethod
    def similarity(cls, factor: complex, origin: complex) -> Affine:
        """Return the map that takes the point z = x + yi to factor·z + origin."""
        return cls(factor.real, -factor.imag, origin.real, factor.imag, factor.real, origin.imag)

    @property
    def scale(self) -> float:
        return math.hypot(self.a, self.d)

    def at(self, x: float, y: float) -> tuple[float, float]:
        return self.a * x + self.b * y + self.c, self.d * x + self.e * y + self.f

    def after(self, inner: Affine) -> Affine:
        a, b, c, d, e, f = self
        p, q, r, s, t, u = inner
        return Affine(a * p + b * s, a * q + b * t, a * r + b * u + c, d * p + e * s, d * q + e * t, d * r + e * u + f)


def eye_strip(landmarks: Sequence[float], size: int, spacing: int) -> Affine:
    """Return the map from a strip `size` high to the photo.

    The eyes are `spacing` apart, each in the middle of a square at one end.
    """
    x1, y1, x2, y2 = landmarks[:4]
    cos, sin, middle = (x2 - x1) / spacing, (y2 - y1) / spacing, (size - 1) / 2
    return Affine(cos, -sin, x1 - middle * (cos - sin), sin, cos, y1 - middle * (sin + cos))


def aligned_view(landmarks: Sequence[float], size: int) -> Affine:
    """Return the map from an aligned face to the photo: the inverse of the landmarks' best fit to the template.

    Landmarks that are not given do not count.
    """
    points, targets = (np.array(values, np.float64).view(np.complex128) for values in (landmarks, TEMPLATE))
    given = np.isfinite(points)
    points, targets = points[given], targets[given] * size / TEMPLATE_SIDE
    centred = points - points.mean()
    factor = np.vdot(centred, targets - targets.mean()) / np.vdot(centred, centred)
    return Affine.similarity(complex(1 / factor), complex(points.mean() - targets.mean() / factor))


def face_side(size: int) -> int:
    """Return the short side at which faces are stored, so that training can take a random crop: 129 for 113."""
    return round(size * 129 / 113)


def box_view(box: Sequence[float], widening: float, side: int) -> tuple[Affine, int, int]:
    """Return the map from a picture with the short side `side` to a widened box, and the picture's width and height."""
    x, y, w, h = box
    factor = min(w, h) * widening / side
    width, height = (min(round(side * length / min(w, h)), 2 * side) for length in (w, h))
    return Affine.zoom(factor, x + (w - width * factor - 1) / 2, y + (h - height * factor - 1) / 2), width, height


def box_around(landmarks: Sequence[float]) -> tuple[float, float, float, float]:
    """Return a box like a face detector's, for sources that give landmarks alone."""
    x1, y1, x2, y2, _, _, x4, y4, x5, y5 = landmarks
    eyes_x, eyes_y = (x1 + x2) / 2, (y1 + y2) / 2
    down_x, down_y = (x4 + x5) / 2 - eyes_x, (y4 + y5) / 2 - eyes_y
    if math.isnan(down_x + down_y):
        down_x, down_y = (y1 - y2) * 1.1, (x2 - x1) * 1.1
    # From the eyes to the mouth, because that length does not shrink when the head turns.
    height = 2.8 * math.hypot(down_x, down_y)
    width = 0.78 * height
    return eyes_x + 0.3 * down_x - width / 2, eyes_y + 0.3 * down_y - height / 2, width, height


def screen(landmarks: NDArray[np.float32], min_eye_distance: float, max_nose_offset: float | None) -> NDArray[np.uint8]:
    """Return the status of a row of landmarks, or of each, under the filters. Without a nose a face is frontal."""
    x1, y1, x2, y2, nose_x, nose_y = landmarks[..., :6].astype(np.float64).T
    with np.errstate(all="ignore"):
        dx, dy = x2 - x1, y2 - y1
        distance = np.hypot(dx, dy)
        nose_x, nose_y = nose_x - (x1 + x2) / 2, nose_y - (y1 + y2) / 2
        along, below = (nose_x * dx + nose_y * dy) / distance**2, nose_y * dx - nose_x * dy
        reasons = {
            Status.bad_landmarks: ~((distance > 0) & (distance < 1e5)),
            Status.too_small: distance < min_eye_distance,
            # A face that is really upside down has its eyes in this order too, but its nose on the right side of them.
            Status.eyes_swapped: (dx < 0) & ~(below > 0),
            Status.turned_away: np.abs(along) >= (np.inf if max_nose_offset is None else max_nose_offset),
        }
    statuses = np.zeros(distance.shape, np.uint8)
    for reason in reversed(reasons):
        statuses[reasons[reason]] = reason
    return statuses


def far_too_small(landmarks: NDArray[np.float32], min_eye_distance: float) -> NDArray[np.bool_]:
    """Return which rows fail the size filter even if their landmarks are rough."""
    return np.asarray(screen(landmarks, ROUGH_SHARE * min_eye_distance, None) == Status.too_small)
