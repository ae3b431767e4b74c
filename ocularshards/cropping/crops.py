"""What is cut from a photo at its landmarks, and how much the pixels there look like a pair of eyes.

Eyes and brows are darker than the cheeks and the nose's bridge, and the two halves mirror each other. One face's score
is weak evidence: sunglasses, hair and hard light lower it. Over many faces it is strong.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ocularshards.cropping.geometry import Affine, aligned_view, box_view, eye_strip, face_side
from ocularshards.cropping.jpeg import Pixels
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected, Status

FACE_WIDENING = 1.3


def mirrored(pixels: Pixels) -> Pixels:
    return cast(Pixels, cv2.flip(pixels, 1))


def eyes_inside(photo: Photo, landmarks: Sequence[float]) -> bool:
    """Return whether the point between the eyes is in the photo. One eye may be just past the edge."""
    x1, y1, x2, y2 = landmarks[:4]
    return 0 <= (x1 + x2) / 2 < photo.width and 0 <= (y1 + y2) / 2 < photo.height


def eyes_well_inside(photo: Photo, eyes: ArrayLike, margin: float) -> NDArray[np.bool_]:
    """Return whether both eyes, or those of each row, lie further inside the photo than `margin` eye distances."""
    points = np.asarray(eyes)
    distances = np.linalg.norm(points[..., 2:] - points[..., :2], axis=-1)
    return np.asarray(np.minimum(points, (photo.width, photo.height) * 2 - points).min(axis=-1) > margin * distances)


async def cut_eyes(photo: Photo, landmarks: Sequence[float], size: int, spacing: int) -> dict[str, Pixels]:
    """Return both eyes, by the subject's side. The left is mirrored, so that the nose is on the right of each."""
    if not eyes_inside(photo, landmarks):
        raise Rejected(Status.outside_photo)
    strip = await photo.warp_in_turn(eye_strip(landmarks, size, spacing), size + spacing, size)
    return {"left": mirrored(strip[:, spacing:]), "right": strip[:, :size]}


async def cut_face(photo: Photo, box: Sequence[float] | None, size: int) -> dict[str, Pixels]:
    """Return the widened box, or without one the whole of a photo that is already a face crop."""
    if box is None:
        return {"face": await photo.warp_in_turn(*box_view((0, 0, photo.width, photo.height), 1, face_side(size)))}
    x, y, w, h = box
    if not (w > 0 and h > 0 and max(w, h) < 4 * max(photo.width, photo.height)):
        raise Rejected(Status.bad_landmarks)
    if not (0 <= x + w / 2 < photo.width and 0 <= y + h / 2 < photo.height):
        raise Rejected(Status.outside_photo)
    return {"face": await photo.warp_in_turn(*box_view(box, FACE_WIDENING, face_side(size)))}


async def cut_aligned(photo: Photo, landmarks: Sequence[float], size: int) -> dict[str, Pixels]:
    if not eyes_inside(photo, landmarks):
        raise Rejected(Status.outside_photo)
    return {"face": await photo.warp_in_turn(aligned_view(landmarks, size), size, size)}


async def resize_eye(photo: Photo, side: str, size: int) -> dict[str, Pixels]:
    """Return an image of one eye as its crop. A left eye is mirrored, and one of unknown side stays as it is."""
    pixels = await photo.resized(size)
    return {side: mirrored(pixels) if side == "left" else pixels}


# The patch in pixels: its size, the eye distance, and the row of the eyes. Each pixel is the mean of 3 × 3 samples.
_WIDTH, _HEIGHT, _SPACING, _ROW, _SAMPLES = 24, 16, 12, 5.5, 3
_INNER = np.s_[..., 1:13, 2:22]
# A Gaussian blur of a patch, as a matrix for each direction.
_BLUR_DOWN, _BLUR_ALONG = (
    cv2.GaussianBlur(np.eye(side, dtype=np.float32), (1, 17), 2, borderType=cv2.BORDER_REPLICATE)
    for side in (_HEIGHT, _WIDTH)
)
# Detail that is weaker than this, as a share of the brightness, counts as none.
_FLAT = 0.015


def _detail(patches: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return a patch, or each of several, without the slow changes that uneven light makes."""
    inner = (patches - _BLUR_DOWN @ patches @ _BLUR_ALONG.T)[_INNER]
    detail: NDArray[np.floating] = inner - inner.mean(axis=(-2, -1), keepdims=True)
    return detail


def _template() -> NDArray[np.floating]:
    x, y = np.meshgrid((np.arange(_WIDTH) - (_WIDTH - 1) / 2) / _SPACING, (np.arange(_HEIGHT) - _ROW) / _SPACING)

    def spots(across: float, down: float, width: float, height: float) -> NDArray[np.floating]:
        return np.asarray(np.exp(-(((abs(x) - across) / width) ** 2 + ((y - down) / height) ** 2) / 2))

    eyes, brows = spots(0.5, 0, 0.2, 0.12), spots(0.5, -0.3, 0.25, 0.07)
    bridge, cheeks = spots(0, 0.05, 0.12, 0.25), spots(0.5, 0.35, 0.25, 0.12)
    detail = _detail(0.5 * bridge + 0.4 * cheeks - eyes - 0.5 * brows)
    detail /= math.sqrt(np.vdot(detail, detail))
    return detail


_TEMPLATE = _template()


def eye_pattern(photo: Photo, landmarks: Sequence[float]) -> float | None:
    """Return about 0.6 on eyes and about 0 elsewhere, or None where the pixels are flat, smooth or mere noise."""
    (pattern,) = eye_patterns(photo, [landmarks]).tolist()
    return None if math.isnan(pattern) else float(pattern)


def eye_patterns(photo: Photo, places: Sequence[Sequence[float]]) -> NDArray[np.floating]:
    """Return `eye_pattern` for each of several pairs of eyes, with NaN in place of None."""
    patches = np.empty((len(places), _HEIGHT, _WIDTH), np.uint8)
    for patch, landmarks in zip(patches, places, strict=True):
        left, right = complex(*landmarks[:2]), complex(*landmarks[2:4])
        step = (right - left) / (_SPACING * _SAMPLES)
        origin = (left + right) / 2 - step * (_SAMPLES * complex(_WIDTH / 2, _ROW + 0.5) - complex(0.5, 0.5))
        pixels = photo.warp(Affine.similarity(step, origin), _SAMPLES * _WIDTH, _SAMPLES * _HEIGHT, exact=False)
        cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGBA2GRAY), (_WIDTH, _HEIGHT), patch, interpolation=cv2.INTER_AREA)
    detail = _detail(np.log(patches + np.float32(16)))
    dot = partial(np.einsum, "...ij,...ij")
    energy = dot(detail, detail)
    # Eyes and brows change quickly from row to row, and slowly along a row.
    down, along = dot(detail[:, 1:], detail[:, :-1]), dot(detail[..., 1:], detail[..., :-1])
    energy[(energy < _TEMPLATE.size * _FLAT**2) | (down > 0.7 * energy) | (along < 0.1 * energy)] = np.nan
    likeness, symmetry = dot(detail, _TEMPLATE) / np.sqrt(energy), dot(detail, detail[..., ::-1]) / energy
    return np.asarray(likeness + 0.4 * symmetry)
