"""Draw the manual's pictures, from synthetic faces and the build's own geometry: python docs/pictures.py"""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon

from ocularshards.cropping.batching import run_alone
from ocularshards.cropping.crops import cut_eyes
from ocularshards.cropping.geometry import eye_strip
from ocularshards.cropping.jpeg import Pixels
from ocularshards.cropping.photo import Photo
from ocularshards.options import SIZE
from ocularshards.synthetic.faces import Person, View, draw

_COLOURS = {"right": "#0072B2", "left": "#D55E00"}
_MIDDLE = (SIZE - 1) / 2


def _face(person: int, eye_distance: float, roll: float) -> tuple[Pixels, list[float]]:
    view = View(400, 420, 200, 185, eye_distance, roll, 0.1)
    return draw(Person.of(0, person), view, np.random.default_rng(person)), view.landmarks.tolist()


def _show_photo(axes: Axes, photo: Pixels, landmarks: list[float]) -> None:
    """With the square that each crop is cut from."""
    strip = eye_strip(landmarks, SIZE, SIZE)
    axes.imshow(photo)
    for side, start in (("right", 0), ("left", SIZE)):
        corners = [strip.at(start + x * SIZE - 0.5, y * SIZE - 0.5) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))]
        axes.add_patch(Polygon(corners, fill=False, color=_COLOURS[side], lw=1.6))
    axes.set_axis_off()


def _show_crop(axes: Axes, photo: Pixels, landmarks: list[float], side: str) -> None:
    axes.imshow(run_alone(None, cut_eyes(Photo(photo), landmarks, SIZE, SIZE))[side][..., :3])
    axes.set(xticks=[], yticks=[])
    for spine in axes.spines.values():
        spine.set(color=_COLOURS[side], lw=2)


def photos_to_crops() -> Figure:
    figure = Figure(figsize=(9, 2.1), layout="constrained")
    faces = _face(3, 100, 0.25), _face(8, 72, -0.15), _face(21, 112, 0.05)
    for part, face in zip(np.ravel(figure.subfigures(1, 3, wspace=0.06)), faces, strict=True):  # type: ignore[arg-type]
        axes = part.subplot_mosaic([["photo", "right"], ["photo", "left"]], width_ratios=[2, 1])
        _show_photo(axes["photo"], *face)
        for side in _COLOURS:
            _show_crop(axes[side], *face, side)
    return figure


def geometry() -> Figure:
    figure, (photo, landmarks) = Figure(figsize=(9, 3.3), layout="constrained"), _face(3, 130, 0.2)
    whole, *crops = figure.subplots(1, 3, width_ratios=[1.3, 1, 1])
    _show_photo(whole, photo, landmarks)
    whole.set_title("the photo and its landmarks")
    points = np.reshape(landmarks, (5, 2))
    whole.plot(*points[:2].T, color="white", lw=1.2)
    whole.plot(*points.T, "o", color="white", mec="black", ms=5)
    label = {"boxstyle": "round,pad=0.15", "color": "white", "alpha": 0.85}
    for number, (x, y) in enumerate(points, 1):
        whole.text(x, y + 14, f"P{number}", ha="center", va="top", bbox=label)
    x, y = points[:2].mean(axis=0)
    whole.text(x, y - 20, "eye distance", ha="center", va="center", rotation=-np.degrees(0.2), bbox=label)
    titles = {"right": "right eye, around P1", "left": "left eye, around P2, mirrored"}
    for axes, (side, title) in zip(crops, titles.items(), strict=True):
        _show_crop(axes, photo, landmarks, side)
        axes.axhline(_MIDDLE, color="white", lw=0.7, ls="--")
        axes.axvline(_MIDDLE, color="white", lw=0.7, ls="--")
        ticks = [0, _MIDDLE, SIZE - 1]
        axes.set(title=title, xticks=ticks, yticks=ticks, xlabel="toward the nose →")
    return figure


if __name__ == "__main__":
    for picture in (photos_to_crops, geometry):
        path = Path(__file__).with_name(f"{picture.__name__.replace('_', '-')}.jpg")
        picture().savefig(path, dpi=110, pil_kwargs={"quality": 90, "subsampling": 0})
