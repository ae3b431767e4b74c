"""Crops that are never written: those of photos that a model is used on."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import cv2
import msgspec
import numpy as np

from ocularshards.building.cropper import Cropper, Outcome
from ocularshards.building.plan import Plan
from ocularshards.cropping.status import MEANINGS, Status
from ocularshards.errors import OcularshardsError
from ocularshards.machine import Workers
from ocularshards.options import BuildOptions, LandmarkOptions
from ocularshards.progress import Progress, log
from ocularshards.shards.manifest import Geometry
from ocularshards.sources import ONE_EYE
from ocularshards.sources.catalog import Face, faces_of
from ocularshards.sources.read_ahead import read_photos

_TASK = 64
# Each photo's checksum, and what became of it.
_Outcomes = list[tuple[int, Outcome]]


class Crop(NamedTuple):
    source: str
    side: str
    photo_checksum: int
    jpeg: bytes


def as_trained(geometry: Geometry, options: LandmarkOptions) -> BuildOptions:
    """Options that crop as the model's training set was cropped, and filter out no face."""
    given = dataclasses.asdict(options) | msgspec.structs.asdict(geometry)
    return BuildOptions(**given, min_eye_distance=0, max_nose_offset=math.inf)


def crops_of(plan: Plan, cropper: Cropper, workers: Workers, source: Path) -> Iterator[Crop]:
    """In the source's order. At the end it says which photos gave none, and raises an error if all did."""
    faces, statuses = plan.catalog.faces, plan.statuses.copy()
    wanted = np.flatnonzero(statuses == Status.kept)
    parts = [wanted[at : at + _TASK] for at in range(0, len(wanted), _TASK)]
    root = plan.catalog.root.absolute()
    tasks = ((number, cropper, root, faces_of(faces.take(rows))) for number, rows in enumerate(parts))
    with Progress("Describing", len(wanted), "photos") as progress:
        for rows, outcomes in zip(parts, _in_order(workers.map(_crop, tasks)), strict=True):
            statuses[rows] = [outcome.status for _, outcome in outcomes]
            for name, (checksum, outcome) in zip(faces["source"].take(rows).to_pylist(), outcomes, strict=True):
                yield from (Crop(name, side, checksum, jpeg) for side, jpeg in outcome.jpegs.items())
            progress.advance(len(rows))
    drops = []
    for status, total in Counter(statuses[statuses != Status.kept].tolist()).most_common():
        example = faces["source"][np.argmax(statuses == status)].as_py()
        drops.append(f"{total:,} photo(s), such as {example}: {explain(Status(status))}")
    if not (statuses == Status.kept).any():
        raise OcularshardsError("\n  ".join([f"No photo of {source} can be used.", *drops]))
    for drop in drops:
        log.warning("No descriptors for %s", drop)


def explain(status: Status) -> str:
    one_eye = f" Is it an image of one eye? {ONE_EYE}" if status == Status.no_face else ""
    return f"{MEANINGS[status]}.{one_eye}"


def _crop(task: tuple[int, Cropper, Path, list[Face]]) -> tuple[int, _Outcomes]:
    number, cropper, root, faces = task
    cv2.setNumThreads(0)
    return number, [(read.checksum, outcome) for read, outcome in cropper.crop_all(read_photos(faces, root))]


def _in_order(results: Iterator[tuple[int, _Outcomes]]) -> Iterator[_Outcomes]:
    early: dict[int, _Outcomes] = {}
    for number in count():
        while number not in early:
            if (result := next(results, None)) is None:
                return
            early[result[0]] = result[1]
        yield early.pop(number)
