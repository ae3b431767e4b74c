"""One photo to its crops: the path that a build and a model in use both take."""

import math
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ocularshards.cropping import crops, jpeg
from ocularshards.cropping.geometry import box_around, screen
from ocularshards.cropping.landmark_check import check_landmarks
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected, Status
from ocularshards.errors import needs
from ocularshards.files import sha256
from ocularshards.gpus import worker_slot
from ocularshards.shards.manifest import SetOptions
from ocularshards.sources.catalog import Face

if TYPE_CHECKING:
    from ocularshards.cropping.detector.detection import Detection
    from ocularshards.cropping.detector.network import Network


@dataclass(frozen=True, slots=True)
class Detector:
    path: Path
    # How many GPUs the workers share; 0 for the CPU.
    gpus: int

    @property
    def name(self) -> str:
        return f"{self.path.name} {sha256(self.path)[:16]}"


@dataclass(slots=True)
class Outcome:
    status: Status = Status.kept
    jpegs: dict[str, bytes] = field(default_factory=dict)
    # Set where the detector found them.
    landmarks: tuple[float, ...] | None = None
    score: float = math.nan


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

    def __call__(self, face: Face, data: bytes) -> Outcome:
        outcome = Outcome()
        try:
            photo = Photo(data, swapped=self.swapped)
            if self.detects(face):
                self._take(self.detect(photo, face), outcome)
            elif self.checks_each_face and face.landmarks:
                verdict = check_landmarks(photo, face.landmarks, self.network)
                if not verdict.fits:
                    if verdict.detection is None:
                        raise Rejected(Status.misfit)
                    self._take(verdict.detection, outcome)
            outcome.jpegs = {side: jpeg.encode(pixels) for side, pixels in self._cut(photo, face, outcome).items()}
        except Rejected as rejection:
            outcome.status = rejection.status
        return outcome

    @property
    def network(self) -> "Network | None":
        return load_network(self.detector) if self.detector else None

    def detects(self, face: Face) -> bool:
        missing = face.rough or (face.landmarks is None and face.box is None)
        return self.options.detect == "always" or (self.options.detect == "missing" and missing)

    def detect(self, photo: Photo, face: Face) -> "Detection | None":
        network = self.network
        from ocularshards.cropping.detector.detection import detect

        assert network is not None
        hint = face.landmarks
        if hint is not None and (screen(np.array(hint), 0, None) or not crops.eyes_inside(photo, hint)):
            hint = None
        return detect(network, photo, hint, self.options.min_eye_distance)

    def _take(self, found: "Detection | None", outcome: Outcome) -> None:
        if found is None:
            raise Rejected(Status.no_face)
        outcome.landmarks, outcome.score = found.landmarks, found.score
        # Most faces end here, in a thirtieth of the time that all the filters take.
        if 0 < abs(found.eye_line) < self.options.min_eye_distance:
            raise Rejected(Status.too_small)
        if status := screen(np.array(found.landmarks), self.options.min_eye_distance, self.options.max_nose_offset):
            raise Rejected(Status(int(status)))

    def _cut(self, photo: Photo, face: Face, outcome: Outcome) -> dict[str, jpeg.Pixels]:
        size, landmarks = self.options.size, outcome.landmarks or face.landmarks
        if face.side is not None:
            return crops.resize_eye(photo, face.side, size)
        if self.options.crop == "face" and (self.aligned or (face.box and not outcome.landmarks)):
            return crops.cut_face(photo, face.box, size)
        if landmarks is None:
            raise Rejected(Status.no_landmarks)
        if self.options.crop == "aligned":
            return crops.cut_aligned(photo, landmarks, size)
        if self.options.crop == "face":
            return crops.cut_face(photo, box_around(landmarks), size)
        return crops.cut_eyes(photo, landmarks, size, round(self.options.eye_spacing * (face.spacing or 1)))


@cache
def load_network(detector: Detector) -> "Network":
    with needs("detect"):
        from ocularshards.cropping.detector.network import Network

    return Network(detector.path, worker_slot() % detector.gpus if detector.gpus else None)
