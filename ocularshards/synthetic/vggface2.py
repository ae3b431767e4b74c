"""Synthetic faces in VGGFace2's layout."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from ocularshards.building.workers import workers
from ocularshards.cropping.geometry import LANDMARKS, box_around
from ocularshards.sources.vggface2 import LIST, PER_POSE
from ocularshards.synthetic.faces import Person, View, as_jpeg, draw

_POSE_YAWS = (0.0, 0.6, 1.1)
_FEW = 400


@dataclass(frozen=True, slots=True)
class _Album:
    folder: Path
    names: Sequence[str]
    seed: int
    eye_distance: float
    posed: bool


def names_for(identities: Iterable[int], photos: int) -> list[str]:
    return [f"n{identity:06d}/{photo + 1:04d}_01" for identity in identities for photo in range(photos)]


def write_split(
    root: Path, split: str, names: Sequence[str], *, seed: int = 0, eye_distance: float = 44, posed: bool = False
) -> None:
    """Write photos, landmarks and boxes for names like n000001/0001_01.

    `posed` ones are a Pose list, and are saved as one.
    """
    albums: dict[str, list[str]] = {}
    for name in names:
        albums.setdefault(name.partition("/")[0], []).append(name)
    tasks = [_Album(root / split, album, seed, eye_distance, posed) for album in albums.values()]
    if len(names) <= _FEW:
        rows = [row for task in tasks for row in _draw_album(task)]
    else:
        with workers(None, None) as pool:
            rows = [row for album in pool.map(_draw_album, tasks) for row in album]
    rows.sort()
    (root / "bb_landmark").mkdir(exist_ok=True)
    tables = {
        "landmark": (
            ",".join(LANDMARKS).upper(),
            [(name, [f"{value:.4f}" for value in points]) for name, points in rows],
        ),
        "bb": ("X,Y,W,H", [(name, [f"{value:.0f}" for value in box_around(points)]) for name, points in rows]),
    }
    for kind, (header, cells) in tables.items():
        lines = [f"NAME_ID,{header}\n", *(f'"{name}",{",".join(values)}\n' for name, values in cells)]
        (root / "bb_landmark" / f"loose_{kind}_{split}.csv").write_text("".join(lines))
    if posed:
        (root / LIST).write_text("".join(f"{name}.jpg\n" for name in names))


def _draw_album(album: _Album) -> list[tuple[str, list[float]]]:
    cv2.setNumThreads(0)
    identity = album.names[0].partition("/")[0]
    (album.folder / identity).mkdir(parents=True, exist_ok=True)
    person, rows = Person.of(album.seed, int(identity[1:])), []
    for place, name in enumerate(album.names):
        rng = np.random.default_rng([album.seed, int(identity[1:]), place + 1])
        yaw = rng.choice([-1, 1]) * _POSE_YAWS[place // PER_POSE] + rng.normal(0, 0.08) if album.posed else None
        view = View.loose(rng, album.eye_distance, yaw)
        (album.folder / f"{name}.jpg").write_bytes(as_jpeg(draw(person, view, rng)))
        # As a detector's would, the landmarks miss by a little.
        rows.append((name, (view.landmarks + rng.normal(0, 0.012 * view.eye_distance, 10)).tolist()))
    return rows
