"""One photo to its crops: the path that a build and a model in use both take."""

import math
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ocularshards.cropping import crops, jpeg
from ocularshards.cropping.geometry import box_around, screen
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected, Status
from ocularshards.errors import needs
from ocularshards.gpus import worker_slot
from ocularshards.shards.manifest import SetOptions
from ocularshards.sources.catalog import Face

if TYPE_CHECKING:
    from ocularshards.cropping.networks import Network


@dataclass(frozen=True, slots=True)
class Detector:
    path: Path
    # How many GPUs the workers share; 0 for the CPU.
    gpus: int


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

    def __call__(self, face: Face, data: bytes) -> Outcome:
        outcome = Outcome()
        try:
            photo = Photo(data)
            missing = face.rough or (face.landmarks is None and face.box is None)
            if self.detector and (missing or self.options.detect == "always"):
                self._detect(self.detector, photo, face, outcome)
            outcome.jpegs = {side: jpeg.encode(pixels) for side, pixels in self._cut(photo, face, outcome).items()}
        except Rejected as rejection:
            outcome.status = rejection.status
        return outcome

    def _detect(self, detector: Detector, photo: Photo, face: Face, outcome: Outcome) -> None:
        network = load_network(detector)
        from ocularshards.cropping.detection import detect

        hint = face.landmarks
        if hint is not None and (screen(np.array(hint), 0, None) or not crops.eyes_inside(photo, hint)):
            hint = None
        if (found := detect(network, photo, hint, self.options.min_eye_distance)) is None:
            raise Rejected(Status.no_face)
        outcome.landmarks, outcome.score = found.landmarks, found.score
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
        if self.options.crop == "face":
            return crops.cut_face(photo, box_around(landmarks), size)
        return crops.cut_eyes(photo, landmarks, size, round(self.options.eye_spacing * (face.spacing or 1)))


@cache
def load_network(detector: Detector) -> "Network":
    with needs("detect"):
        from ocularshards.cropping.networks import Network

    return Network(detector.path, worker_slot() % detector.gpus if detector.gpus else None)
