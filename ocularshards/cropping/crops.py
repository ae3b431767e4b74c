"""The cuts: two eyes from a face, a loose face, an aligned face, and an eye that is already cut out."""

from collections.abc import Sequence
from typing import cast

import cv2

from ocularshards.cropping.geometry import aligned_view, box_view, eye_strip, face_side
from ocularshards.cropping.jpeg import Pixels
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected, Status

FACE_WIDENING = 1.3


def mirrored(pixels: Pixels) -> Pixels:
    return cast(Pixels, cv2.flip(pixels, 1))


def eyes_inside(photo: Photo, landmarks: Sequence[float]) -> bool:
    """Whether the point between the eyes is in the photo. One eye may be just past the edge."""
    x1, y1, x2, y2 = landmarks[:4]
    return 0 <= (x1 + x2) / 2 < photo.width and 0 <= (y1 + y2) / 2 < photo.height


def cut_eyes(photo: Photo, landmarks: Sequence[float], size: int, spacing: int) -> dict[str, Pixels]:
    """Both eyes, by the subject's side. The left one is mirrored, so that the nose is on the right of each."""
    if not eyes_inside(photo, landmarks):
        raise Rejected(Status.outside_photo)
    strip = photo.warp(eye_strip(landmarks, size, spacing), size + spacing, size)
    return {"left": mirrored(strip[:, spacing:]), "right": strip[:, :size]}


def cut_face(photo: Photo, box: Sequence[float] | None, size: int) -> dict[str, Pixels]:
    """The widened box, or without one the whole of a photo that is already a face crop."""
    if box is None:
        return {"face": photo.warp(*box_view((0, 0, photo.width, photo.height), 1, face_side(size)))}
    x, y, w, h = box
    if not (w > 0 and h > 0 and max(w, h) < 4 * max(photo.width, photo.height)):
        raise Rejected(Status.bad_landmarks)
    if not (0 <= x + w / 2 < photo.width and 0 <= y + h / 2 < photo.height):
        raise Rejected(Status.outside_photo)
    return {"face": photo.warp(*box_view(box, FACE_WIDENING, face_side(size)))}


def cut_aligned(photo: Photo, landmarks: Sequence[float], size: int) -> dict[str, Pixels]:
    if not eyes_inside(photo, landmarks):
        raise Rejected(Status.outside_photo)
    return {"face": photo.warp(aligned_view(landmarks, size), size, size)}


def resize_eye(photo: Photo, side: str, size: int) -> dict[str, Pixels]:
    """The left one is mirrored. One of unknown side stays as it is."""
    pixels = photo.resized(size)
    return {side: mirrored(pixels) if side == "left" else pixels}
