"""One photo to its crops: the path that a build and a model in use both take."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np

from ocularshards.base.files import local_path, locked
from ocularshards.base.progress import log
from ocularshards.cropping import crops, jpeg
from ocularshards.cropping.batching import FaceNetwork, next_step, run_together
from ocularshards.cropping.detector import covered
from ocularshards.cropping.detector.search import Detection, check_landmarks, detect, other_faces
from ocularshards.cropping.geometry import box_around, screen
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected, Status, advice_without_face
from ocularshards.errors import OcularshardsError, needs, one_line
from ocularshards.hardware.cpu import Workers
from ocularshards.hardware.gpus import worker_slot
from ocularshards.hardware.onnx_files import whole_checksum
from ocularshards.options import Device, LandmarkOptions
from ocularshards.shards.format import SetOptions
from ocularshards.sources.catalog import Face, Read

# The photos that are searched together: at most so many on a CPU and on a GPU, with at most so many pixels.
_GROUP, _CPU_GROUP, _GPU_GROUP, _GROUP_PIXELS = 32, 128, 256, 32_000_000
# The eye distance over the height of a face is about 0.35 from the front, and 0.2 for those that are turned away.
_FRONTAL_EYES = 0.25
# Each worker that detects on a card holds its own copy of the network there, and CUDA's context.
_WORKERS_PER_GPU = 8
# What becomes of a photo with several large faces: the most central is taken without a look at the others; or the
# photo is rejected where another face might as well be meant; or it is rejected in any case.
SeveralFaces = Literal["take", "refuse if in doubt", "refuse"]


@dataclass(frozen=True, slots=True)
class Detector:
    path: Path
    # How many GPUs the workers share; 0 for the CPU.
    gpus: int

    @property
    def name(self) -> str:
        return f"{self.path.name} {whole_checksum(self.path)[:16]}"


@dataclass(slots=True)
class Outcome:
    status: Status = Status.kept
    jpegs: dict[str, bytes] = field(default_factory=dict)
    # Set where the detector found the landmarks.
    detection: Detection | None = None
    # What there is to say about this very photo: advice if it is rejected, and otherwise a warning.
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Cropper:
    options: SetOptions
    detector: Detector | None
    # Whether each photo is a face crop already.
    aligned: bool = False
    # Whether red and blue are in each other's places.
    swapped: bool = False
    # Whether each face's given landmarks are judged. Those that do not fit are the detector's to replace, if any.
    checks_each_face: bool = False
    several_faces: SeveralFaces = "take"

    def crop_all(self, reads: Iterable[Read]) -> Iterator[tuple[Read, Outcome]]:
        """Yield each photo with its outcome, in order. The photos of a group take each step together."""
        most = _GROUP if self.detector is None else _GPU_GROUP if self.detector.gpus else _CPU_GROUP
        group: list[tuple[Read, Photo | Status]] = []
        pixels = 0
        for read in reads:
            try:
                photo = read.status or Photo(read.data, read.face.file, swapped=self.swapped)
            except Rejected as rejection:
                photo = rejection.status
            group.append((read, photo))
            pixels += photo.width * photo.height if isinstance(photo, Photo) else 0
            if len(group) == most or pixels > _GROUP_PIXELS:
                yield from self._crop_together(group)
                group, pixels = [], 0
        yield from self._crop_together(group)

    def _crop_together(self, group: list[tuple[Read, Photo | Status]]) -> Iterator[tuple[Read, Outcome]]:
        network = self.network
        searches = [self.crop(photo, read.face) for read, photo in group if isinstance(photo, Photo)]
        outcomes = iter(run_together(network, searches))
        return ((read, next(outcomes) if isinstance(photo, Photo) else Outcome(photo)) for read, photo in group)

    async def crop(self, photo: Photo, face: Face) -> Outcome:
        """Return the JPEGs of one photo's crops, or why it has none."""
        outcome = Outcome()
        try:
            if self.detects(face):
                self._take(await self.detect(photo, face), photo, outcome)
            elif self.checks_each_face and face.landmarks:
                verdict = await check_landmarks(photo, face.landmarks, self.network)
                if not verdict.fits:
                    if verdict.detection is None:
                        raise Rejected(Status.misfit)
                    self._take(verdict.detection, photo, outcome)
            # Landmarks that fit say which face is meant.
            if self.several_faces != "take" and outcome.detection and (not face.landmarks or not self.detects(face)):
                outcome.detail = await self._check_other_faces(photo, outcome.detection)
            cut = await self._cut(photo, face, outcome)
            await next_step()
            outcome.jpegs = {side: jpeg.encode(pixels) for side, pixels in cut.items()}
        except Rejected as rejection:
            outcome.status, outcome.detail = rejection.status, rejection.detail
        return outcome

    async def _check_other_faces(self, photo: Photo, taken: Detection) -> str:
        """Reject a photo for its other large faces, or return a sentence that says which is taken if it has any."""

        def place(found: Detection) -> str:
            return f"({found.centre.real:.0f}, {found.centre.imag:.0f})"

        assert self.network is not None
        middle, others = complex(photo.width, photo.height) / 2, await other_faces(self.network, photo, taken)
        for other in others:
            further = (abs(other.centre - middle) - abs(taken.centre - middle)) / taken.height
            is_rival = other.height > 1.3 * taken.height or (other.height > 0.75 * taken.height and further < 0.5)
            if is_rival or self.several_faces == "refuse":
                raise Rejected(
                    Status.several_faces,
                    f"Those at {place(taken)} and {place(other)} could each be meant. "
                    "Crop the photo to one, or give its eyes with --landmarks.",
                )
        return f"shows {len(others) + 1} large faces. Taking the most central, at {place(taken)}." if others else ""

    @property
    def network(self) -> FaceNetwork | None:
        return load_network(self.detector) if self.detector else None

    def detects(self, face: Face) -> bool:
        return self.options.detect == "always" or (self.options.detect == "missing" and face.is_unlocated)

    async def detect(self, photo: Photo, face: Face) -> Detection | None:
        network = self.network
        assert network is not None
        hint = face.landmarks
        if hint is not None and (screen(np.array(hint), 0, None) or not crops.eyes_inside(photo, hint)):
            hint = None
        return await detect(network, photo, hint, self.options.min_eye_distance)

    def _take(self, found: Detection | None, photo: Photo, outcome: Outcome) -> None:
        """Record a detection in the outcome, and reject it if the filters do."""
        if found is None:
            raise Rejected(Status.no_face, advice_without_face(photo.width, photo.height))
        outcome.detection = found
        # Most faces end here, in a thirtieth of the time that all the filters take.
        if 0 < abs(found.eye_line) < self.options.min_eye_distance:
            raise Rejected(Status.too_small)
        status = screen(np.array(found.landmarks), self.options.min_eye_distance, self.options.max_nose_offset)
        # Under a mask the nose is a guess, and only the eyes say how far the face is turned.
        is_wide = abs(found.eye_line) >= _FRONTAL_EYES * found.height
        if status == Status.turned_away and is_wide and covered.hides_nose(photo, found.landmarks):
            outcome.detection = found._replace(landmarks=covered.as_frontal(found.landmarks))
        elif status:
            raise Rejected(Status(int(status)))

    async def _cut(self, photo: Photo, face: Face, outcome: Outcome) -> dict[str, jpeg.Pixels]:
        size, landmarks = self.options.size, (outcome.detection or face).landmarks
        if face.side is not None:
            return await crops.resize_eye(photo, face.side, size)
        if self.options.crop == "face" and (self.aligned or (face.box and not outcome.detection)):
            return await crops.cut_face(photo, face.box, size)
        if landmarks is None:
            raise Rejected(Status.no_landmarks)
        if self.options.crop == "aligned":
            return await crops.cut_aligned(photo, landmarks, size)
        if self.options.crop == "face":
            return await crops.cut_face(photo, box_around(landmarks), size)
        return await crops.cut_eyes(photo, landmarks, size, round(self.options.eye_spacing * (face.spacing or 1)))


@cache
def load_network(detector: Detector) -> FaceNetwork:
    with needs("infer"):
        from ocularshards.cropping.detector.network import Network

    return Network(detector.path, worker_slot() % detector.gpus if detector.gpus else None)


# Where insightface 2.1 gets its packs.
PACKS = "https://github.com/deepinsight/insightface/releases/download/model-zoo/"


def prepare_detector(options: LandmarkOptions, workers: Workers) -> Detector:
    # A worker is asked, because the node that starts a cluster's build seldom has a GPU itself.
    gpus, advice = next(workers.map(_gpus, [options.device]))
    if gpus:
        workers.at_most(_WORKERS_PER_GPU * gpus)
    name = str(options.detector)
    path = _on_disk(name) or _download(name)
    if not Path(name).is_file():
        log.warning("The weights of insightface's %s are for non-commercial research only.", name)
    if advice:
        log.warning("There is a GPU. To detect on it, %s", advice)
    log.info("Detecting with %s on %s.", path.name, f"{gpus} GPU(s)" if gpus else "the CPU")
    return Detector(path.resolve(), gpus)


def detector_at_hand(options: LandmarkOptions) -> Detector | None:
    """Return the detector for checking a table, if it is on this machine and can run. Nothing is downloaded."""
    path = _on_disk(str(options.detector))
    return Detector(path.resolve(), 0) if path and find_spec("onnxruntime") and find_spec("onnx") else None


def _gpus(device: Device) -> tuple[int, str | None]:
    """Return how many GPUs to detect on, and what to do about any that cannot be used."""
    with needs("infer"):
        from ocularshards.hardware.onnx import GPU_ADVICE, usable_gpus

    gpus, idle = usable_gpus(device)
    return gpus, GPU_ADVICE if idle else None


def _folder_of(pack: str) -> Path:
    """Return the folder in which insightface itself keeps a pack."""
    return Path.home() / ".insightface/models" / pack


def _on_disk(name: str) -> Path | None:
    if local_path(name).is_file():
        return Path(name)
    if not name.isidentifier():
        raise OcularshardsError(f"There is no detector at {name}.")
    files = sorted(_folder_of(name).rglob("*.onnx"))
    return next((path for path in files if path.name.startswith(("det_", "scrfd"))), None)


def _download(pack: str) -> Path:
    from http.client import HTTPException
    from urllib.request import urlopen
    from zipfile import BadZipFile, ZipFile

    folder, url = _folder_of(pack), f"{PACKS}{pack}.zip"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.parent.with_name(f"{pack}.lock")), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not any(folder.glob("*")):
            log.info("Downloading %s.", url)
            try:
                with urlopen(url, timeout=60) as response, Path(scratch, "pack.zip").open("wb+") as archive:
                    shutil.copyfileobj(response, archive)
                    ZipFile(archive).extractall(Path(scratch, "pack"))
                Path(scratch, "pack").replace(folder)
            except (OSError, HTTPException, BadZipFile) as error:
                raise OcularshardsError(
                    f"Cannot download the pack {pack} from {url} ({one_line(error)}). Without a network, unpack it "
                    f"into {folder}, or give an ONNX file with --detector, or a table with --landmarks."
                ) from None
    if path := _on_disk(pack):
        return path
    raise OcularshardsError(f"{folder} has no detector, named det_*.onnx or scrfd*.onnx. Name one with --detector.")
