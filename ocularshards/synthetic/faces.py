"""Cartoon faces of people who do not exist. They differ around the eyes; their photos differ in everything else."""

from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np
import simplejpeg
from numpy.typing import ArrayLike, NDArray

from ocularshards.building.workspace import SYNTHETIC_MARK
from ocularshards.cropping.jpeg import Pixels

Doubles = NDArray[np.float64]
_ARC = np.linspace(0, np.pi, 13)
_CIRCLE = np.stack([f(np.linspace(0, 2 * np.pi, 28, endpoint=False)) for f in (np.cos, np.sin)], axis=1)
_SUBPIXEL_BITS = 4


@dataclass(frozen=True, slots=True)
class Person:
    """How a person looks. Lengths are in eye distances. x runs from an eye towards its temple."""

    skin: Doubles
    hair: Doubles
    iris: Doubles
    # The eye's half width, upper and lower opening, and slant.
    eye: Doubles
    # The brow's height, arch, slant, thickness and half length.
    brow: Doubles
    crease: float
    bag: float
    freckles: Doubles

    @classmethod
    def of(cls, seed: int, number: int) -> Person:
        rng = np.random.default_rng([seed, number])
        return cls(
            skin=rng.uniform(0.55, 1) * np.array([232, 188, 160]) + rng.uniform(-7, 7, 3),
            hair=rng.uniform(0.15, 1) * np.array([130, 95, 60]) + rng.uniform(0, 20, 3),
            iris=rng.uniform(10, 130, 3),
            eye=rng.uniform([0.17, 0.06, 0.035, -0.18], [0.26, 0.125, 0.08, 0.18]),
            brow=rng.uniform([0.2, 0.0, -0.22, 0.02, 0.2], [0.36, 0.1, 0.22, 0.1, 0.34]),
            crease=rng.uniform(-0.03, 0.07),
            bag=rng.uniform(-0.06, 0.13),
            freckles=rng.uniform([-0.3, 0.14], [0.35, 0.42], (rng.integers(0, 6), 2)),
        )


@dataclass(frozen=True, slots=True)
class View:
    width: int
    height: int
    # Where the point between the eyes is, their distance, and the turns of the head in radians.
    x: float
    y: float
    eye_distance: float
    roll: float
    yaw: float

    @classmethod
    def loose(cls, rng: np.random.Generator, eye_distance: float = 44, yaw: float | None = None) -> View:
        """Return a loose crop like VGGFace2's, whose median is 244×265 with the eyes about 44 px apart."""
        width = float(np.clip(eye_distance * 5.5 * rng.lognormal(0, 0.42), 64, 4000))
        yaw = float(np.clip(rng.normal(0, 0.36), -1.1, 1.1)) if yaw is None else yaw
        x, y = rng.normal([0.5, 0.46], 0.025) * width
        return cls(
            round(width),
            round(width * rng.uniform(1, 1.17)),
            x,
            y,
            width * rng.uniform(0.17, 0.205),
            rng.normal(0, 0.12),
            yaw,
        )

    def project(self, points: ArrayLike, depth: float = 0) -> Doubles:
        """Take points from the face's own plane, with the eyes at (∓0.5, 0), to the photo."""
        across, down = np.asarray(points, float).T * self.eye_distance
        across = across * np.cos(self.yaw) + depth * self.eye_distance * np.sin(self.yaw)
        cos, sin = np.cos(self.roll), np.sin(self.roll)
        return np.stack([self.x + cos * across - sin * down, self.y + sin * across + cos * down], axis=-1)

    @property
    def landmarks(self) -> Doubles:
        eyes, mouth = self.project([[-0.5, 0], [0.5, 0]]), self.project([[-0.42, 1.13], [0.42, 1.13]], 0.15)
        return np.concatenate([eyes, self.project([[0, 0.58]], 0.55), mouth]).ravel()


class _Canvas:
    def __init__(self, pixels: Pixels, view: View):
        self.pixels, self._view = pixels, view

    def _fixed(self, points: ArrayLike, depth: float) -> list[NDArray[np.int32]]:
        return [np.round(self._view.project(points, depth) * (1 << _SUBPIXEL_BITS)).astype(np.int32)]

    def fill(self, points: ArrayLike, colour: ArrayLike, depth: float = 0) -> None:
        cv2.fillPoly(self.pixels, self._fixed(points, depth), np.asarray(colour).tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)

    def stroke(self, points: ArrayLike, colour: ArrayLike, width: float, depth: float = 0) -> None:
        thickness = max(1, round(width * self._view.eye_distance))
        cv2.polylines(
            self.pixels,
            self._fixed(points, depth),
            False,
            np.asarray(colour).tolist(),
            thickness,
            cv2.LINE_AA,
            _SUBPIXEL_BITS,
        )


def draw(person: Person, view: View, rng: np.random.Generator) -> Pixels:
    size = (view.width, view.height)
    canvas = _Canvas(cast(Pixels, cv2.resize(rng.integers(20, 236, (9, 9, 3), np.uint8), size)), view)
    canvas.fill(_CIRCLE * [1.9, 1.1] + [0, 2.9], rng.uniform(0, 255, 3))
    canvas.fill(_CIRCLE * [1.4, 1.55] + [0, -0.1], person.hair, -0.3)
    canvas.fill(_CIRCLE * [1.17, 1.38] + [0, 0.42], person.skin)
    canvas.stroke([[0, 0.42], [0, 0.58]], person.skin * 0.9, 0.1, 0.55)
    canvas.stroke([[-0.16, 0.66], [0, 0.71], [0.16, 0.66]], person.skin * 0.6, 0.04, 0.45)
    smile = np.stack([0.42 * np.cos(_ARC), 1.13 + rng.uniform(0, 0.15) * np.sin(_ARC)], axis=1)
    canvas.stroke(smile, person.skin * [0.8, 0.45, 0.5], 0.08, 0.15)
    mood = rng.normal([1, 0, 0], [0.08, 0.012, 0.02])
    for side in (-1, 1):
        _draw_eye(canvas, person, side, *mood)
    return _photograph(canvas.pixels, view, rng)


def _draw_eye(canvas: _Canvas, person: Person, side: int, opening: float, frown: float, gaze: float) -> None:
    def curve(half: float, rise: float, slant: float, level: float = 0) -> Doubles:
        x = half * np.cos(_ARC)
        return np.stack([side * (0.5 + x), level - rise * np.sin(_ARC) - slant * x], axis=1)

    half, upper, lower, slant = person.eye
    lid, sill = curve(half, upper * opening, slant), curve(half, -lower, slant)
    canvas.fill(_CIRCLE * [0.33, 0.19] + [side * 0.47, -0.02], person.skin * 0.84)
    canvas.fill(np.concatenate([lid, sill[::-1]]), (205, 200, 195))
    for radius, colour in ((0.1, person.iris), (0.04, (12, 12, 12))):
        disc = _CIRCLE * radius + [side * 0.5 + gaze, 0]
        disc[:, 1] = disc[:, 1].clip(-upper * opening, lower)
        canvas.fill(disc, colour)
    canvas.stroke(lid, person.hair * 0.4, 0.025)
    if person.crease > 0.015:
        canvas.stroke(curve(half, upper * opening, slant, -person.crease), person.skin * 0.6, 0.012)
    if person.bag > 0.03:
        canvas.stroke(curve(half * 0.9, -lower, slant, person.bag), person.skin * 0.68, 0.015)
    height, arch, tilt, thickness, length = person.brow
    top, bottom = (curve(length, arch, tilt, frown - height - lift) for lift in (thickness, 0))
    canvas.fill(np.concatenate([top, bottom[::-1]]), person.hair)
    for x, y in person.freckles:
        canvas.fill(_CIRCLE[::3] * 0.018 + [side * (0.5 + x), y], person.skin * 0.55)


def _photograph(pixels: Pixels, view: View, rng: np.random.Generator) -> Pixels:
    """Add uneven coloured light, soft focus and grain."""
    size = (view.width, view.height)
    light = 128 * rng.uniform(0.6, 1.1) * rng.uniform(0.85, 1.15, 3) * rng.uniform(0.75, 1.25, (3, 3, 1))
    lit = cv2.multiply(pixels, cv2.resize(light.astype(np.uint8), size), scale=1 / 128)
    soft = cv2.GaussianBlur(lit, (0, 0), 0.3 + view.eye_distance * 0.02 * rng.random() ** 2)
    grain = cv2.resize(rng.integers(0, 24, (view.height // 2 + 1, view.width // 2 + 1), np.uint8), size)
    return cast(Pixels, cv2.addWeighted(soft, 1, cv2.cvtColor(grain, cv2.COLOR_GRAY2RGB), 1, -12))


def as_jpeg(pixels: Pixels, quality: int = 75) -> bytes:
    """Encode a photo, with the comment that marks every set built from it as synthetic."""
    jpeg: bytes = simplejpeg.encode_jpeg(pixels, quality, "RGB", "420")
    end_of_jfif = 4 + int.from_bytes(jpeg[4:6])
    return b"".join(
        (jpeg[:end_of_jfif], b"\xff\xfe", (len(SYNTHETIC_MARK) + 2).to_bytes(2), SYNTHETIC_MARK, jpeg[end_of_jfif:])
    )
