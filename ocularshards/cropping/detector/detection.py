"""Finding the one face that a photo is of, with as small an input to the network as will do."""

import cmath
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ocularshards.cropping.detector.network import CLOSE_UP, COARSE, Network
from ocularshards.cropping.detector.onnx_graph import Shape
from ocularshards.cropping.eye_pattern import eye_pattern
from ocularshards.cropping.geometry import ROUGH_SHARE, Affine, box_around
from ocularshards.cropping.photo import Photo

# A coarse pass finds the face, and a close-up places its eyes: to 3% of their distance, as 640 px does.
SIDE = max(CLOSE_UP)
_CLOSE_UP_COVER = 1.15
# If that fails: an input's side, and how many times the photo's it covers. A tight face needs a margin to be seen.
_FURTHER_VIEWS = ((SIDE, 2.0), (320, 1.0), (640, 1.0))
_THRESHOLD = 0.5
# Detectors also see upright faces in turned ones, and in skin. Those get lower scores, above all in a coarse pass, and
# lack the pattern of eyes. A face that reaches this is clear. Any other is looked at from each side.
_CLEAR = 0.745
# The same for a coarse pass alone, and for one that only has to show that a face is too small.
_CLEAR_COARSE, _CLEAR_AND_TINY = 0.7, 0.55
_PATTERN_WEIGHT = 0.2
# What the close-up, the pattern and half the coarse pass must add up to from the best side.
_CONFIRMED = 0.76
_QUARTER_TURNS = (1j, -1, -1j)
_DIAGONALS = tuple(cmath.rect(1, math.radians(degrees)) for degrees in (45, -45, 135, -135))
# Past this lean, in radians, a face is looked at again upright: detectors pull its eyes towards the level.
_MOST_LEAN = 0.4


class Detection(NamedTuple):
    landmarks: tuple[float, ...]
    score: float
    centre: complex
    height: float
    # The direction in the photo of the input's x axis.
    turn: complex = 1
    # The score of a coarse pass at it, where that came first and saw it.
    coarse_score: float = 0

    @property
    def eye_line(self) -> complex:
        return complex(*self.landmarks[2:4]) - complex(*self.landmarks[:2])


def detect(network: Network, photo: Photo, hint: Sequence[float] | None, min_eye_distance: float) -> Detection | None:
    """The face nearest the landmarks `hint`, or without them the one nearest the centre, whichever way up it is.

    A face that is far too small for `min_eye_distance` keeps its first, rough landmarks.
    """
    search = _Search(network, photo, ROUGH_SHARE * min_eye_distance)
    face = None if hint is None else search.near(hint)
    target = _middle(photo) if hint is None else _box_of(hint)[0]
    face = face or search.anywhere(target, 1)
    if face is None:
        face = next(filter(None, (search.anywhere(target, turn) for turn in _QUARTER_TURNS)), None)
    if face is None:
        return None
    return search.levelled(face) if search.is_clear(face) else search.from_each_side(face)


def other_faces(network: Network, photo: Photo, face: Detection) -> list[Detection]:
    """The clear faces of the photo besides `face` that are at least half as high."""
    search, longest = _Search(network, photo, 0), max(photo.width, photo.height)
    side = min(640, max(SIDE, round(64 * longest / face.height)))
    faces = [face]
    for seen in _faces_in(network, photo, _middle(photo), longest, (side, side), turn=face.turn):
        if seen.height > 0.4 * face.height and all(
            abs(seen.centre - each.centre) > 0.4 * each.height for each in faces
        ):
            close = search.closer(seen)
            if close and close.height > 0.5 * face.height and search.is_clear(close):
                faces.append(close)
    return faces[1:]


def _middle(photo: Photo) -> complex:
    return complex(photo.width - 1, photo.height - 1) / 2


def _box_of(landmarks: Sequence[float]) -> tuple[complex, float]:
    """Its centre and its height."""
    left, top, width, height = box_around(landmarks)
    return complex(left + width / 2, top + height / 2), height


@dataclass(frozen=True, slots=True)
class _Search:
    network: Network
    photo: Photo
    # Faces with closer eyes get no close-up.
    least_eye_distance: float

    def near(self, hint: Sequence[float]) -> Detection | None:
        hinted = Detection(tuple(hint), 0, *_box_of(hint))
        lean = cmath.phase(hinted.eye_line)
        if abs(lean) > 2 * _MOST_LEAN:
            hinted = hinted._replace(turn=cmath.rect(1, lean))
        if self._tiny(hinted) and (face := self._around(hinted, COARSE)) and self._tiny(face):
            return face._replace(coarse_score=face.score)
        if (face := self._around(hinted, CLOSE_UP)) is None:
            return None
        if max(math.dist(hint[at : at + 2], face.landmarks[at : at + 2]) for at in (0, 2)) < 0.12 * face.height:
            # Landmarks from elsewhere that agree are as good as a coarse pass.
            return face._replace(coarse_score=1)
        # The view was framed by wrong landmarks.
        return self._around(face, CLOSE_UP) or face

    def anywhere(self, target: complex, turn: complex) -> Detection | None:
        best = None
        for face in self._whole_views(target, turn):
            if best is not None and abs(face.centre - target) >= abs(best.centre - target):
                continue
            # A faint face counts only where its close-up is clear.
            if face.score < _THRESHOLD or not self._tiny(face):
                face = self.closer(face) or face
            if face.score >= _THRESHOLD:
                best = face
                # Further off, it may be a bystander beside a face that only a larger input shows.
                if abs(best.centre - target) < 0.6 * best.height:
                    break
        return best

    def closer(self, face: Detection) -> Detection | None:
        close = self._around(face, CLOSE_UP)
        return close and close._replace(coarse_score=face.coarse_score)

    def is_clear(self, face: Detection) -> bool:
        # The eyes of a face this low are too close together whichever way up it is.
        low = face.coarse_score and 0.4 * face.height < self.least_eye_distance
        if self._tiny(face) and (low or face.coarse_score >= _CLEAR_AND_TINY):
            return True
        missing = _CLEAR - max((face.score + face.coarse_score) / 2, face.score - 0.12)
        # A mouth has some of the pattern too, so that makes up for only so much.
        return missing <= 0 or (missing < 0.08 and missing <= self._pattern(face))

    def from_each_side(self, face: Detection) -> Detection | None:
        """The face from the side where it is clearest, or None where it is no face from any."""
        own = self._coarse_score(face)
        if own >= _CLEAR_COARSE or (own >= _CLEAR_AND_TINY and (self._tiny(face) or self._pattern(face) >= 0.08)):
            return self.levelled(face)
        for turns in (_QUARTER_TURNS, _DIAGONALS):
            sides = [
                (self._coarse_score(side), side) for side in (face._replace(turn=face.turn * turn) for turn in turns)
            ]
            best_coarse = max(own, *(coarse_score for coarse_score, _ in sides))
            seen = [
                (close.score + self._pattern(close) + coarse_score / 2, close)
                for coarse_score, side in ((own, face), *sides)
                if coarse_score >= best_coarse - 0.15 and (close := self._close_up(side, face))
            ]
            evidence, best = max(seen, key=itemgetter(0), default=(0, face))
            if evidence >= _CONFIRMED:
                # From another side, the first guess at its place and size was a poor one.
                return self.levelled(best if best.turn == face.turn else self._around(best, CLOSE_UP) or best)
        return None

    def _close_up(self, side: Detection, face: Detection) -> Detection | None:
        """Of one `side` of `face`, which has had its own."""
        return face if side is face and not self._tiny(face) else self._around(side, CLOSE_UP)

    def _coarse_score(self, face: Detection) -> float:
        seen = self._around(face._replace(height=1.3 * face.height), COARSE, threshold=0)
        return seen.score if seen else 0

    def _pattern(self, face: Detection) -> float:
        return _PATTERN_WEIGHT * (eye_pattern(self.photo, face.landmarks) or 0)

    def levelled(self, face: Detection) -> Detection:
        for _ in range(2):
            if self._tiny(face) or abs(cmath.phase(face.eye_line / face.turn)) < _MOST_LEAN:
                break
            upright = self._around(face._replace(turn=face.eye_line / abs(face.eye_line)), CLOSE_UP)
            if upright is None or upright.score < face.score:
                break
            face = upright
        return face

    def _tiny(self, face: Detection) -> bool:
        return abs(face.eye_line) < self.least_eye_distance

    def _whole_views(self, target: complex, turn: complex) -> Iterator[Detection]:
        photo, longest = self.photo, max(self.photo.width, self.photo.height)
        if face := _look(self.network, photo, _middle(photo), longest, COARSE, target, turn=turn):
            yield face._replace(coarse_score=face.score)
        for side, cover in _FURTHER_VIEWS:
            if side > SIDE and side > 3 * longest:
                return
            shape = (side * photo.height // longest, side * photo.width // longest)
            shape = shape if turn.real else shape[::-1]
            if face := _look(self.network, photo, _middle(photo), longest * cover, shape, target, turn=turn):
                yield face

    def _around(self, face: Detection, shape: Shape, threshold: float = _THRESHOLD) -> Detection | None:
        """The face of about this centre and height, seen so that it fills the input."""
        extent = min(_CLOSE_UP_COVER * face.height, 4 * max(self.photo.width, self.photo.height))
        large = shape == CLOSE_UP
        found = _look(self.network, self.photo, face.centre, extent, shape, face.centre, large=large, turn=face.turn)
        near = found and found.score >= threshold and abs(found.centre - face.centre) < 0.5 * face.height
        return found if near else None


def _look(
    network: Network,
    photo: Photo,
    middle: complex,
    extent: float,
    shape: Shape,
    target: complex,
    *,
    large: bool = False,
    turn: complex = 1,
) -> Detection | None:
    """The face nearest `target`."""
    return next(_faces_in(network, photo, middle, extent, shape, target, large=large, turn=turn), None)


def _faces_in(
    network: Network,
    photo: Photo,
    middle: complex,
    extent: float,
    shape: Shape,
    target: complex | None = None,
    *,
    large: bool = False,
    turn: complex = 1,
) -> Iterator[Detection]:
    """Those in an input of `shape`, whose long side covers `extent` pixels around `middle`. Nearest `target` first."""
    factor = extent / (min(network.fixed_shape) if network.fixed_shape else max(shape))
    height, width = network.fixed_shape or (network.step * max(1, math.ceil(side / network.step)) for side in shape)
    # Detectors count from the outer corner of the first pixel.
    corner = middle - turn * factor * complex(width, height) / 2
    view = Affine.similarity(turn * factor, corner + turn * factor * complex(0.5, 0.5))
    found = network(photo.warp(view, width, height, exact=False), large=large)
    distances = abs(found.centres - ((middle if target is None else target) - corner) / (turn * factor))
    while len(distances) and distances[nearest := distances.argmin()] < np.inf:
        # Several anchors see one face. Their mean is steadier than the best of them.
        same = abs(found.centres - found.centres[nearest]) < 0.25 * found.heights[nearest]
        same[nearest] = True
        scores = found.scores * same
        weights = scores * (factor / scores.sum())
        yield Detection(
            tuple((turn * (found.landmarks @ weights) + corner).astype(np.complex64).view(np.float32).tolist()),
            float(scores.max()),
            turn * complex(found.centres @ weights) + corner,
            float(found.heights @ weights),
            turn,
        )
        distances[same] = np.inf
