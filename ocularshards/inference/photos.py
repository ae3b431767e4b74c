"""The crops of photos that a model is used on. They are never written."""

import dataclasses
import io
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from ocularshards.base.files import StrPath, local_path
from ocularshards.base.progress import Progress, log
from ocularshards.building.checks import cropper_for
from ocularshards.building.cropper import Cropper, Outcome, detector_at_hand
from ocularshards.building.plan import Plan, make_plan, when_to_detect
from ocularshards.building.workers import InProcess
from ocularshards.cropping.detector.batching import FaceNetwork, run_alone
from ocularshards.cropping.detector.search import Detection, other_faces
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import MEANINGS, Rejected, Status
from ocularshards.errors import OcularshardsError
from ocularshards.hardware.cpu import Workers
from ocularshards.options import BuildOptions, LandmarkOptions
from ocularshards.shards.format import Geometry
from ocularshards.sources import ONE_EYE, unlabelled
from ocularshards.sources.catalog import Catalog, Face, faces_of, read_photos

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


if TYPE_CHECKING:
    import PIL.Image

# A path, the bytes of an image file, an image of Pillow's, or an array of height × width in RGB, RGBA or grey.
type Image = StrPath | bytes | NDArray[Any] | PIL.Image.Image
Landmarks = Sequence[float] | Sequence[Sequence[float]] | np.ndarray
# Files that are mistaken for photos, by how they begin. HEIC and AVIF share their container with videos.
_OTHER_FILES = {
    rb"....ftyp(hei|hev|mif|msf|avi[fs]|crx)|\xff\x0a|....(JXL |jP  )|\xff\x4f\xff\x51": (
        "it is a photo in a format that is not read, such as HEIC or AVIF. Convert it to JPEG or PNG."
    ),
    rb"....(ftyp|moov|mdat)|RIFF....AVI |\x1a\x45\xdf\xa3|FLV|\0\0\x01[\xb3\xba]|\x30\x26\xb2\x75": (
        "it is a video. Save one of its frames as JPEG or PNG."
    ),
    rb"%PDF": "it is a PDF document. Save the photo in it as JPEG or PNG.",
    rb"PK\x03\x04|\x1f\x8b|.{257}ustar": "it is an archive. Unpack it, and name one photo.",
    rb"(?!P\d)[^\0-\x08\x0e-\x1f\xff]*\Z": "it is text or is empty, and is no image.",
}


class PhotoCropper:
    """It gets the detector ready once, when a photo first needs it."""

    def __init__(self, options: BuildOptions):
        self._options = options
        self._detector_at_hand = detector_at_hand(options)
        self._croppers: dict[tuple[str, str], Cropper] = {}

    def __call__(self, image: Image, landmarks: Landmarks | None = None, side: str | None = None) -> dict[str, bytes]:
        """The JPEG of each crop, by its side."""
        options = self._options if side is None else replace(self._options, side=side)  # type: ignore[arg-type]
        path = local_path(image) if isinstance(image, str | os.PathLike) else None
        if path is not None and not path.is_file():
            raise OcularshardsError(f"{path} is a folder, not a photo." if path.is_dir() else f"{path} does not exist.")
        if path is not None and landmarks is None:
            catalog = unlabelled.read(path, options)
        else:
            catalog = unlabelled.of_one_image(path, landmarks, options)
            if catalog.content != "eyes" and landmarks is None:
                options = replace(options, detect=options.detect or "always")
        name, (face,) = str(path or "the image"), faces_of(catalog.faces)
        cropper = self._cropper(catalog, face, options)
        try:
            if status := make_plan(catalog, cropper.options).statuses[0]:
                raise Rejected(Status(status))
            photo = Photo(face.read(catalog.root) if path else _checked(image), name, swapped=cropper.swapped)
            outcome = run_alone(cropper.network, cropper.crop(photo, face))
            if outcome.status:
                raise Rejected(outcome.status)
        except Rejected as rejection:
            table = f" with {catalog.landmark_file}" if catalog.landmark_file else ""
            raise OcularshardsError(f"Cannot use {name}{table}: {_cause(rejection.status, path or image)}") from None
        if outcome.detection and cropper.checks_each_face:
            log.warning("The landmarks for %s do not fit it, so its face is detected again.", name)
        # Landmarks that fit say which face is meant.
        if outcome.detection and cropper.network and (face.landmarks is None or cropper.checks_each_face):
            _check_other_faces(name, cropper.network, photo, outcome.detection)
        return outcome.jpegs

    def _cropper(self, catalog: Catalog, face: Face, options: BuildOptions) -> Cropper:
        key = catalog.content, when_to_detect(catalog, options)
        if key not in self._croppers:
            self._croppers[key] = cropper_for(catalog, options, InProcess())
        cropper = self._croppers[key]
        if face.landmarks is None or cropper.detects(face) or not options.check_landmarks:
            return cropper
        return replace(cropper, detector=cropper.detector or self._detector_at_hand, checks_each_face=True)


def _cause(status: Status, image: object) -> str:
    """Return why a photo was rejected, and for a file that is no photo, what it is."""
    if status in (Status.corrupt, Status.too_large) and isinstance(image, Path | bytes):
        with image.open("rb") if isinstance(image, Path) else io.BytesIO(image) as file:
            start = file.read(512)
        for pattern, cause in _OTHER_FILES.items():
            if re.match(pattern, start, re.DOTALL):
                return cause
    return explain(status)


def _checked(image: object) -> bytes | NDArray[Any] | PIL.Image.Image:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, np.ndarray):
        import PIL.Image

        if isinstance(image, PIL.Image.Image):
            return image
        raise OcularshardsError(
            f"A photo is a path, a file's bytes, a PIL image or a NumPy array, not a {type(image).__name__}."
        )
    is_picture = image.ndim >= 2 and image.shape[2:] in ((), (1,), (3,), (4,)) and image.size
    if image.dtype.kind not in "uif" or not is_picture:
        raise OcularshardsError(
            f"A photo's pixels must be numbers, of height × width × 3. These are {image.dtype}, of {image.shape}."
        )
    return image[..., 0] if image.shape[2:] == (1,) else image


def _check_other_faces(name: str, network: FaceNetwork, photo: Photo, taken: Detection) -> None:
    """Where a photo has several large faces, say which is taken, or refuse if another might as well be meant."""
    middle = complex(photo.width, photo.height) / 2

    def place(found: Detection) -> str:
        return f"({found.centre.real:.0f}, {found.centre.imag:.0f})"

    others = run_alone(network, other_faces(network, photo, taken))
    for other in others:
        further = (abs(other.centre - middle) - abs(taken.centre - middle)) / taken.height
        if other.height > 1.3 * taken.height or (other.height > 0.75 * taken.height and further < 0.5):
            raise OcularshardsError(
                f"{name} shows several faces, and those at {place(taken)} and {place(other)} could each be meant. "
                "Crop the photo to one, or give its eyes with --landmarks."
            )
    if others:
        log.warning("%s shows %d large faces. Taking the most central, at %s.", name, len(others) + 1, place(taken))
