"""Finding the one face that a photo is of, with as small an input to the network as will do.

The searches are coroutines, which `batching` runs.
"""

import cmath
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ocularshards.cropping.batching import CLOSE_UP, COARSE, FAINTEST, Candidates, FaceNetwork, Shape, View
from ocularshards.cropping.crops import eye_pattern, eye_patterns, eyes_inside, eyes_well_inside
from ocularshards.cropping.detector import covered
from ocularshards.cropping.geometry import ROUGH_SHARE, Affine, box_around, screen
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
# A masked face is best seen with room around the photo: an input, how many times the photo it covers, and the score.
_ROOMY, _ROOMY_COVER, _CLEAR_WITH_ROOM = (320, 320), 5 / 3, 0.55
# The search for eyes alone starts from so many faint faces, and then from guesses: how many eye distances the photo
# is wide, and how far down it the eyes are.
_FAINT_FACES = 4
_GUESSES, _FOR_STRIPS = ((2.2, 0.5), (2.2, 0.33), (2.2, 0.7)), ((3.5, 0.5),)
# It follows each for so many looks, until the eyes move by less than this share of their distance.
_LOOKS, _SETTLED = 4, 0.06
# In a drawn face, a pair of eyes scores about 0.83. A single eye or anything else seldom reaches 0.7.
_HOPELESS, _BOTH_EYES = 0.5, 0.74
# The eye distances that a view of a drawn face covers: to tell eyes from other things, and then to place them well.
_TO_FIND, _TO_PLACE = 4.0, 3.4
# Eyes alone look much the same upside down. Their scores in these views tell which way is up, with this for upright.
_TO_ORIENT, _MOSTLY_UPRIGHT = (2.9, 3.4, 4.0, 4.8), 0.2
# Under this score, eyes that are turned over are not considered.
_RIVAL = 0.7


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


async def detect(
    network: FaceNetwork, photo: Photo, hint: Sequence[float] | None, min_eye_distance: float
) -> Detection | None:
    """Return the face nearest the landmarks `hint`, or else nearest the centre, whichever way up it is.

    A face that is far too small for `min_eye_distance` keeps its first, rough landmarks.
    """
    search = _Search(network, photo, ROUGH_SHARE * min_eye_distance)
    face = None if hint is None else await search.near(hint)
    target = _middle(photo) if hint is None else _box_of(hint)[0]
    for turn in (1, *_QUARTER_TURNS):
        if face := face or await search.anywhere(target, turn):
            break
    if face and search.is_clear(face):
        return await search.levelled(face)
    face = face and await search.from_each_side(face)
    if face and (face.score >= _CLEAR or abs(cmath.phase(face.eye_line)) < math.pi / 4):
        return face
    return await search.harder(face, hint, target) if network.is_discerning else face


async def other_faces(network: FaceNetwork, photo: Photo, face: Detection) -> list[Detection]:
    """Return the clear faces of the photo besides `face` that are at least half as high."""
    search, longest = _Search(network, photo, 0), max(photo.width, photo.height)
    side = min(640, max(SIDE, round(64 * longest / face.height)))
    faces = [face]
    for seen in await search.look(_middle(photo), longest, (side, side), _middle(photo), face.turn):
        if seen.height > 0.4 * face.height and all(
            abs(seen.centre - each.centre) > 0.4 * each.height for each in faces
        ):
            close = await search.closer(seen)
            if not (close and search.is_clear(close)):
                close = await search.pair_near(seen.landmarks) if network.is_discerning else None
            if close and close.height > 0.5 * face.height and abs(close.centre - face.centre) > 0.4 * face.height:
                faces.append(close)
    return faces[1:]


def _middle(photo: Photo) -> complex:
    return complex(photo.width - 1, photo.height - 1) / 2


def _box_of(landmarks: Sequence[float]) -> tuple[complex, float]:
    """Return the centre and the height of the face that has these landmarks."""
    left, top, width, height = box_around(landmarks)
    return complex(left + width / 2, top + height / 2), height


@dataclass(frozen=True, slots=True)
class _Search:
    network: FaceNetwork
    photo: Photo
    # Faces with closer eyes get no close-up.
    least_eye_distance: float
    # What the views of the whole photo showed, however faintly.
    seen: list[Detection] = field(default_factory=list)

    async def near(self, hint: Sequence[float]) -> Detection | None:
        hinted = Detection(tuple(hint), 0, *_box_of(hint))
        lean = cmath.phase(hinted.eye_line)
        if abs(lean) > 2 * _MOST_LEAN:
            hinted = hinted._replace(turn=cmath.rect(1, lean))
        if self._tiny(hinted) and (face := await self._around(hinted, COARSE)) and self._tiny(face):
            return face._replace(coarse_score=face.score)
        if (face := await self._around(hinted, CLOSE_UP)) is None:
            return None
        if max(math.dist(hint[at : at + 2], face.landmarks[at : at + 2]) for at in (0, 2)) < 0.12 * face.height:
            # Landmarks from elsewhere that agree are as good as a coarse pass.
            return face._replace(coarse_score=1)
        # The view was framed by wrong landmarks.
        return await self._around(face, CLOSE_UP) or face

    async def anywhere(self, target: complex, turn: complex) -> Detection | None:
        best = None
        for number, (shape, extent) in enumerate(self._whole_views(turn)):
            face = next(await self.look(_middle(self.photo), extent, shape, target, turn), None)
            self.seen.extend([face] if face else [])
            if face is None or (best is not None and abs(face.centre - target) >= abs(best.centre - target)):
                continue
            if number == 0:
                face = face._replace(coarse_score=face.score)
            # A faint face counts only where its close-up is clear.
            if face.score < _THRESHOLD or not self._tiny(face):
                face = await self.closer(face) or face
            if face.score >= _THRESHOLD:
                best = face
                # Further off, it may be a bystander beside a face that only a larger input shows.
                if abs(best.centre - target) < 0.6 * best.height:
                    break
        return best

    async def closer(self, face: Detection) -> Detection | None:
        close = await self._around(face, CLOSE_UP)
        return close and close._replace(coarse_score=face.coarse_score)

    def is_clear(self, face: Detection) -> bool:
        # The eyes of a face this low are too close together whichever way up it is.
        low = face.coarse_score and 0.4 * face.height < self.least_eye_distance
        if self._tiny(face) and (low or face.coarse_score >= _CLEAR_AND_TINY):
            return True
        missing = _CLEAR - max((face.score + face.coarse_score) / 2, face.score - 0.12)
        # A mouth has some of the pattern too, so that makes up for only so much.
        return missing <= 0 or (missing < 0.08 and missing <= self._pattern(face))

    async def from_each_side(self, face: Detection) -> Detection | None:
        """Return the face from the side where it is clearest, or None where it is no face from any."""
        own = await self._coarse_score(face)
        if own >= _CLEAR_COARSE or (own >= _CLEAR_AND_TINY and (self._tiny(face) or self._pattern(face) >= 0.08)):
            return await self.levelled(face)
        for turns in (_QUARTER_TURNS, _DIAGONALS):
            turned = [face._replace(turn=face.turn * turn) for turn in turns]
            sides = [(await self._coarse_score(side), side) for side in turned]
            best_coarse = max(own, *(coarse_score for coarse_score, _ in sides))
            seen = [
                (close.score + self._pattern(close) + coarse_score / 2, close)
                for coarse_score, side in ((own, face), *sides)
                if coarse_score >= best_coarse - 0.15 and (close := await self._close_up(side, face))
            ]
            evidence, best = max(seen, key=itemgetter(0), default=(0, face))
            if evidence >= _CONFIRMED:
                # From another side, the first guess at its place and size was a poor one.
                return await self.levelled(
                    best if best.turn == face.turn else await self._around(best, CLOSE_UP) or best
                )
        return None

    async def _close_up(self, side: Detection, face: Detection) -> Detection | None:
        """Return the close-up of one `side` of `face`, or `face` itself where it has had that one."""
        return face if side is face and not self._tiny(face) else await self._around(side, CLOSE_UP)

    async def _coarse_score(self, face: Detection) -> float:
        seen = await self._around(face._replace(height=1.3 * face.height), COARSE, threshold=0)
        return seen.score if seen else 0

    def _pattern(self, face: Detection) -> float:
        return _PATTERN_WEIGHT * (eye_pattern(self.photo, face.landmarks) or 0)

    async def levelled(self, face: Detection) -> Detection:
        for _ in range(2):
            if self._tiny(face) or abs(cmath.phase(face.eye_line / face.turn)) < _MOST_LEAN:
                break
            upright = await self._around(face._replace(turn=face.eye_line / abs(face.eye_line)), CLOSE_UP)
            if upright is None or upright.score < face.score:
                break
            face = upright
        return face

    async def harder(self, turned: Detection | None, hint: Sequence[float] | None, target: complex) -> Detection | None:
        """Search a photo that has shown no face, or only a doubtful one that is `turned`. Most such have a mask."""
        extent = _ROOMY_COVER * max(self.photo.width, self.photo.height)
        roomy = next(await self.look(_middle(self.photo), extent, _ROOMY, target, 1), None)
        self.seen.extend([roomy] if roomy else [])
        face = turned
        if roomy and roomy.score >= max(_CLEAR_WITH_ROOM, turned.score if turned else 0):
            pair = await self.pair_near(roomy.landmarks)
            face = pair if pair and _offset(roomy.landmarks, pair) < MOST_OFFSET else roomy
        if (face := face or await self.by_eyes_alone(hint)) is None:
            return None
        # Without a mouth, a face looks much the same when it is turned over.
        other = await self.pair_near((*face.landmarks[2:4], *face.landmarks[:2]))
        is_rival = other and other.score >= _RIVAL and await self._uprightness(other) > await self._uprightness(face)
        return other if is_rival else face

    async def by_eyes_alone(self, hint: Sequence[float] | None) -> Detection | None:
        """Find a face of which little but the eyes can be seen."""
        width, height = self.photo.width, self.photo.height
        faint = sorted(self.seen, key=lambda face: (face.turn != 1, -face.score))[:_FAINT_FACES]
        starts = [*([hint] if hint else []), *(face.landmarks for face in faint)]
        for across, down in _GUESSES + _FOR_STRIPS * (width > 2 * height):
            starts.append(((width - width / across) / 2, down * height, (width + width / across) / 2, down * height))
        for eyes in starts:
            if face := await self.pair_near(eyes):
                return face
        return None

    async def pair_near(self, eyes: Sequence[float]) -> Detection | None:
        """Draw a face around where the eyes may be, and follow the detector until it is sure of them or gives up."""
        for number in range(_LOOKS):
            face = await self._at_eyes(eyes, _TO_FIND)
            if face is None or (number and face.score < _HOPELESS):
                return None
            moved, eyes = _offset(eyes, face), face.landmarks
            if moved < _SETTLED:
                break
        else:
            return None
        # The photo's edge against a drawn face can pass for eyes.
        is_pair = eyes_well_inside(self.photo, eyes[:4], 0.1) and face.score + self._pattern(face) / 2 >= _BOTH_EYES
        if not is_pair or abs(face.eye_line) < _LEAST_DISTANCE:
            return None
        for _ in range(2):
            face = await self._at_eyes(face.landmarks, _TO_PLACE) or face
        return face._replace(landmarks=covered.as_frontal(face.landmarks))

    async def _uprightness(self, face: Detection) -> float:
        """Return a score that is higher for eyes whose brows are above them."""
        views = [await self._at_eyes(face.landmarks, span) for span in _TO_ORIENT]
        views.append(await self._at_eyes(face.landmarks, _TO_FIND, drawn=False))
        *drawn, plain = (view.score if view else FAINTEST for view in views)
        return sum(drawn) + plain / 2 + _MOSTLY_UPRIGHT * math.cos(cmath.phase(face.eye_line))

    async def _at_eyes(self, eyes: Sequence[float], span: float, *, drawn: bool = True) -> Detection | None:
        """Return the face in a close-up that is `span` eye distances high, with or without a drawn lower half."""
        left, line = complex(*eyes[:2]), complex(*eyes[2:4]) - complex(*eyes[:2])
        distance, middle = abs(line), left + line * (0.5 + covered.MIDDLE)
        if not _LEAST_DISTANCE / 2 < distance < max(self.photo.width, self.photo.height):
            return None
        view = self._view(middle, span * distance, CLOSE_UP, line / distance)
        pixels = await self.photo.warp_in_turn(*view, exact=False)
        if drawn:
            pixels = covered.with_drawn_face(pixels, self.photo, view[0], distance)
        return next(_nearest_first(await View(pixels, large=True), middle, view[0]), None)

    def _tiny(self, face: Detection) -> bool:
        return abs(face.eye_line) < self.least_eye_distance

    def _whole_views(self, turn: complex) -> Iterator[tuple[Shape, float]]:
        """Yield the shape of each input, and how many pixels of the photo its long side covers."""
        photo, longest = self.photo, max(self.photo.width, self.photo.height)
        yield COARSE, longest
        for side, cover in _FURTHER_VIEWS:
            if side > SIDE and side > 3 * longest:
                return
            shape = (side * photo.height // longest, side * photo.width // longest)
            yield shape if turn.real else shape[::-1], longest * cover

    async def _around(self, face: Detection, shape: Shape, threshold: float = _THRESHOLD) -> Detection | None:
        """Return the face of about this centre and height, seen so that it fills the input."""
        extent = min(_CLOSE_UP_COVER * face.height, 4 * max(self.photo.width, self.photo.height))
        found = next(await self.look(face.centre, extent, shape, face.centre, face.turn, large=shape == CLOSE_UP), None)
        near = found and found.score >= threshold and abs(found.centre - face.centre) < 0.5 * face.height
        return found if near else None

    async def look(
        self, middle: complex, extent: float, shape: Shape, target: complex, turn: complex, *, large: bool = False
    ) -> Iterator[Detection]:
        """Return the faces in a view of the photo, those nearest `target` first."""
        view = self._view(middle, extent, shape, turn)
        return _nearest_first(await View(await self.photo.warp_in_turn(*view, exact=False), large), target, view[0])

    def _view(self, middle: complex, extent: float, shape: Shape, turn: complex) -> tuple[Affine, int, int]:
        """Return the view, width and height of an input whose long side covers `extent` pixels around `middle`."""
        fixed, step = self.network.fixed_shape, self.network.step
        factor = turn * extent / (min(fixed) if fixed else max(shape))
        height, width = fixed or (step * max(1, math.ceil(side / step)) for side in shape)
        return Affine.similarity(factor, middle - factor * complex(width - 1, height - 1) / 2), width, height


def _nearest_first(found: Candidates, target: complex, view: Affine) -> Iterator[Detection]:
    """Yield the faces that the candidates are of, in the photo's coordinates."""
    # Detectors count from the outer corner of the first pixel.
    corner, factor = complex(*view.at(-0.5, -0.5)), view.scale
    turn = complex(view.a, view.d) / factor
    heights, centres = found.places[:, 0].real, found.places[:, 1]
    distances = abs(centres - (target - corner) / (turn * factor))
    while len(distances) and distances[nearest := distances.argmin()] < np.inf:
        # Several anchors see one face. Their mean is steadier than the best of them.
        same = abs(centres - centres[nearest]) < 0.25 * heights[nearest]
        same[nearest] = True
        scores = found.scores * same
        mean = scores @ found.places * (factor / scores.sum())
        x, y, *landmarks = (turn * mean[1:] + corner).view(np.float32).tolist()
        yield Detection(tuple(landmarks), float(scores.max()), complex(x, y), float(mean[0].real), turn)
        distances[same] = np.inf


# In eye distances. Two good detectors differ by about 0.05.
MOST_OFFSET = 0.2
# A pattern of eyes that is this strong is seldom chance.
_CLEAR_PATTERN = 0.45
_LEAST_DISTANCE = 16


class Verdict(NamedTuple):
    fits: bool
    # The score of `eye_pattern` at the landmarks.
    pattern: float | None = None
    # What the detector found nearest to them, and how far off its eyes are.
    detection: Detection | None = None
    offset: float | None = None


async def check_landmarks(photo: Photo, landmarks: Sequence[float], network: FaceNetwork | None) -> Verdict:
    """Judge landmarks. They fit unless they lie outside the photo, or the eyes are seen to be elsewhere."""
    inside = eyes_inside(photo, landmarks)
    pattern = eye_pattern(photo, landmarks) if inside else None
    if network is not None and (face := await detect(network, photo, landmarks if inside else None, 0)):
        offset = _offset(landmarks, face)
        # The detector can miss a face and find a bystander.
        bystander = offset > 1.5 and (pattern or 0) >= _CLEAR_PATTERN
        return Verdict(inside and (offset <= MOST_OFFSET or bystander), pattern, face, offset)
    return Verdict(inside and not _fit_at_another_size(photo, landmarks, pattern or 0), pattern)


def _offset(landmarks: Sequence[float], face: Detection) -> float:
    misses = [math.dist(landmarks[at : at + 2], face.landmarks[at : at + 2]) for at in (0, 2)]
    # The eyes of a face that is turned away are close together, and no better placed for that.
    return sum(misses) / 2 / max(abs(face.eye_line), 0.33 * face.height)


def _fit_at_another_size(photo: Photo, landmarks: Sequence[float], pattern: float) -> bool:
    """Return whether there are clearly better eyes where the landmarks would be, had the photo been resized."""
    # A face that is turned away has little of the pattern where its eyes are.
    if pattern >= _CLEAR_PATTERN or screen(np.array(landmarks), _LEAST_DISTANCE, 0.4):
        return False
    x1, y1, x2, y2 = landmarks[:4]
    distance, reach = math.hypot(x2 - x1, y2 - y1), math.hypot(x1 + x2, y1 + y2) / 2
    # A step moves the eyes by a tenth of their distance. Sizes within three steps would find the same eyes.
    step = max(0.1 * distance / max(reach, distance), 0.01)
    least, most = math.log(10 / distance), math.log(max(photo.width, photo.height) / distance)
    growths = np.arange(max(least, -2.5), min(most, 2.5), step)
    scaled = np.outer(np.exp(growths[abs(growths) > 2.5 * step]), landmarks[:4])
    # The photo's edges against the black outside would pass for a pattern.
    patterns = eye_patterns(photo, scaled[eyes_well_inside(photo, scaled, 0.3)].tolist())
    return bool((patterns >= max(_CLEAR_PATTERN, pattern + 0.3)).any())
