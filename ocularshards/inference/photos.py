"""The crops of photos that a model is used on, many at a time or one by one. They are never written."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from ocularshards.base.files import StrPath, local_path
from ocularshards.base.kinds import ARCHIVES, kind_among
from ocularshards.base.progress import Progress, log
from ocularshards.building.cropper import Cropper, Detector, Outcome, SeveralFaces, detector_at_hand, prepare_detector
from ocularshards.building.plan import Plan, check_eye_options, resolve
from ocularshards.building.workers import InProcess
from ocularshards.cropping.batching import run_alone
from ocularshards.cropping.geometry import screen
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import MEANINGS, Rejected, Status
from ocularshards.errors import OcularshardsError, UnusablePhoto
from ocularshards.hardware.cpu import Workers
from ocularshards.options import BuildOptions, LandmarkOptions
from ocularshards.shards.format import Geometry
from ocularshards.sources import unlabelled
from ocularshards.sources.catalog import Face, faces_of, read_photos

if TYPE_CHECKING:
    import PIL.Image

# A path, the bytes of an image file, an image of Pillow's, or an array of height × width in RGB, RGBA or grey.
type Image = StrPath | bytes | NDArray[Any] | PIL.Image.Image
Landmarks = Sequence[float] | Sequence[Sequence[float]] | np.ndarray
# Each photo's checksum, and what became of it.
_Outcomes = list[tuple[int, Outcome]]
# The photos that a worker is given at a time.
_TASK = 64
# Files that are mistaken for photos, by their kinds.
_OTHER_FILES = {
    "rare photo": "it is a photo in a format that is not read, such as HEIC or AVIF. Convert it to JPEG or PNG.",
    "video": "it is a video. Save one of its frames as JPEG or PNG.",
    "pdf": "it is a PDF document. Save the photo in it as JPEG or PNG.",
    **dict.fromkeys(ARCHIVES, "it is an archive. Unpack it, and name one photo."),
    "text": "it is text or is empty, and is no image.",
}


class Crop(NamedTuple):
    """One crop, with the name and the checksum of its photo."""

    source: str
    side: str
    photo_checksum: int
    jpeg: bytes


def as_trained(geometry: Geometry, options: LandmarkOptions) -> BuildOptions:
    """Return options that crop as the model's training set was cropped, and filter out no face."""
    given = dataclasses.asdict(options) | msgspec.structs.asdict(geometry)
    return BuildOptions(**given, min_eye_distance=0, max_nose_offset=math.inf)


def crops_of(
    plan: Plan,
    cropper: Cropper,
    workers: Workers,
    source: Path,
    *,
    several_faces: SeveralFaces = "take",
    refused: Callable[[str, str], object] | None = None,
) -> Iterator[Crop]:
    """Yield the crops of many photos in the source's order.

    Args:
        plan: The photos.
        cropper: How they are cut.
        workers: Where that is done.
        source: What messages call the photos.
        several_faces: With "refuse", a photo that shows a second large face gives no crops. "refuse if in doubt" lets
            a plainly central face pass, as `PhotoCropper` does by default. "take" does not look for other faces.
        refused: Called with the name of each photo that gives no crops, and the reason. Without it, those photos are
            summed up in warnings at the end, or in an error if no photo gave any.
    """
    faces, reasons = plan.catalog.faces, defaultdict[Status, list[tuple[str, str]]](list)

    def refuse(name: str, status: Status, detail: str = "") -> None:
        if refused:
            refused(name, _explain(status, detail))
        else:
            reasons[status].append((name, _explain(status, detail)))

    dropped, wanted = np.flatnonzero(plan.statuses), np.flatnonzero(plan.statuses == Status.kept)
    for name, status in zip(faces["source"].take(dropped).to_pylist(), plan.statuses[dropped].tolist(), strict=True):
        refuse(name, Status(status))
    parts = [wanted[at : at + _TASK] for at in range(0, len(wanted), _TASK)]
    root, cropper = plan.catalog.root.absolute(), replace(cropper, several_faces=several_faces)
    tasks = ((number, cropper, root, faces_of(faces.take(rows))) for number, rows in enumerate(parts))
    with Progress("Describing", len(wanted), "photos") as progress:
        for rows, outcomes in zip(parts, _in_order(workers.map(_crop, tasks)), strict=True):
            for name, (checksum, outcome) in zip(faces["source"].take(rows).to_pylist(), outcomes, strict=True):
                if outcome.status:
                    refuse(name, outcome.status, outcome.detail)
                elif outcome.detail:
                    log.warning("%s %s", name, outcome.detail)
                yield from (Crop(name, side, checksum, jpeg) for side, jpeg in outcome.jpegs.items())
            progress.advance(len(rows))
    groups = sorted(reasons.values(), key=len, reverse=True)
    drops = [f"{len(group):,} photo(s), such as {': '.join(group[0])}" for group in groups]
    if sum(map(len, groups)) == len(faces):
        raise OcularshardsError("\n  ".join([f"No photo of {source} can be used.", *drops]))
    for drop in drops:
        log.warning("No descriptors for %s", drop)


def _crop(task: tuple[int, Cropper, Path, list[Face]]) -> tuple[int, _Outcomes]:
    number, cropper, root, faces = task
    cv2.setNumThreads(0)
    return number, [(read.checksum, outcome) for read, outcome in cropper.crop_all(read_photos(faces, root))]


def _in_order(results: Iterator[tuple[int, _Outcomes]]) -> Iterator[_Outcomes]:
    """Yield the outcomes of numbered tasks in the order of their numbers."""
    early: dict[int, _Outcomes] = {}
    for number in count():
        while number not in early:
            if (result := next(results, None)) is None:
                return
            early[result[0]] = result[1]
        yield early.pop(number)


class PhotoCropper:
    """A cropper for one photo at a time. It gets the detector ready once, when a photo first needs it."""

    def __init__(self, options: BuildOptions, several_faces: SeveralFaces = "refuse if in doubt"):
        self._options = options
        swapped = options.colours == "bgr"
        self._cropper = Cropper(
            resolve(options), detector_at_hand(options), swapped=swapped, several_faces=several_faces
        )

    def jpegs_of(self, image: Image, landmarks: Landmarks | None = None, side: str | None = None) -> dict[str, bytes]:
        """Return the JPEG of each crop by its side, or raise an error that names the photo and says why it has none."""
        options = self._options if side is None else replace(self._options, side=side)  # type: ignore[arg-type]
        path = local_path(image) if isinstance(image, str | os.PathLike) else None
        if path is not None and not path.is_file():
            raise OcularshardsError(f"{path} is a folder, not a photo." if path.is_dir() else f"{path} does not exist.")
        name, (face, table) = str(path or "the image"), unlabelled.one_face(path, landmarks, options)
        cropper = self._cropper_for(face, name)
        try:
            if face.landmarks and not cropper.detects(face) and (status := screen(np.array(face.landmarks), 0, None)):
                raise Rejected(Status(int(status)))
            photo = Photo(face.read(path.absolute().parent) if path else _checked(image), name, swapped=cropper.swapped)
            outcome = run_alone(cropper.network, cropper.crop(photo, face))
            if outcome.status:
                raise Rejected(outcome.status, outcome.detail)
        except Rejected as rejection:
            cause = _other_file(rejection.status, path or image) or _explain(rejection.status, rejection.detail)
            raise UnusablePhoto(f"Cannot use {name}{f' with {table}' if table else ''}: {cause}") from None
        if outcome.detection and cropper.checks_each_face:
            log.warning("The landmarks for %s do not fit it, so its face is detected again.", name)
        if outcome.detail:
            log.warning("%s %s", name, outcome.detail)
        return outcome.jpegs

    @cached_property
    def _detector(self) -> Detector:
        return prepare_detector(self._options, InProcess())

    def _cropper_for(self, face: Face, name: str) -> Cropper:
        """Return the cropper that resizes this eye, detects this face, or checks its landmarks."""
        options, cropper = self._options, self._cropper
        if face.side is not None:
            check_eye_options(options)
            return replace(cropper, detector=None)
        if options.detect == "always" or face.is_unlocated:
            if options.detect == "never":
                raise OcularshardsError(f"There are no landmarks for {name}. Give them, or leave --detect never out.")
            return replace(cropper, options=resolve(options, "always"), detector=self._detector)
        checks = options.check_landmarks
        return replace(cropper, detector=cropper.detector if checks else None, checks_each_face=checks)


def _explain(status: Status, detail: str) -> str:
    return f"{MEANINGS[status]}. {detail}".strip()


def _other_file(status: Status, image: object) -> str | None:
    """Return what a rejected file is, if it is of a kind that is mistaken for a photo."""
    if status not in (Status.corrupt, Status.too_large) or not isinstance(image, Path | bytes):
        return None
    return _OTHER_FILES.get(kind_among(_OTHER_FILES, image) or "")


def _checked(image: object) -> bytes | NDArray[Any] | PIL.Image.Image:
    """Return what `Photo` takes for an image that a program hands over, and refuse anything that is none."""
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
