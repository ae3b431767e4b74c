"""From a catalog to its plan and its cropper, with a look at a sample of the photos before any work.

Resized and re-cropped copies of a data set keep its names, and so match its table row for row.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median, mode

import cv2
import msgspec
import numpy as np

from ocularshards.base.progress import log
from ocularshards.building.cropper import Cropper, detector_at_hand, prepare_detector
from ocularshards.building.plan import Plan, make_plan, resolve, when_to_detect
from ocularshards.cropping.batching import run_alone
from ocularshards.cropping.crops import eyes_inside
from ocularshards.cropping.detector.search import Verdict, check_landmarks
from ocularshards.cropping.geometry import LANDMARKS, Affine
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected, advice_without_face
from ocularshards.errors import OcularshardsError
from ocularshards.hardware.cpu import Workers
from ocularshards.options import BuildOptions
from ocularshards.shards.format import SetOptions
from ocularshards.sources.catalog import Catalog, Face, are_rough, faces_of
from ocularshards.sources.folders import own_table
from ocularshards.tables.text import has


def cropper_for(catalog: Catalog, options: BuildOptions, workers: Workers) -> Cropper:
    detector, detect = None, when_to_detect(catalog, options)
    if detect != "never":
        try:
            detector = prepare_detector(options, workers)
        except OcularshardsError as error:
            if options.detect is not None:
                raise
            reason = (
                "These faces have only the template that they were aligned to, which misses the eyes of those that "
                "are turned, so their landmarks are detected. --detect never uses the template."
                if catalog.has_template
                else f"There is no landmark table at {catalog.expected_table}, so faces must be detected."
            )
            raise OcularshardsError(f"{reason} {error}") from None
    resolved = resolve(options, detect, detector.name if detector else None, catalog)
    refuse_whole_faces(catalog, options, resolved)
    return Cropper(resolved, detector, catalog.content == "aligned faces", swapped=options.colours == "bgr")


def checked_plan(catalog: Catalog, cropper: Cropper, options: BuildOptions, workers: Workers) -> tuple[Plan, Cropper]:
    plan = make_plan(catalog, cropper.options)
    if options.check_landmarks:
        cropper = check_source(plan, cropper, options, workers)
    return replace(plan, options=cropper.options), cropper


# A table that fits is believed after the first so many. Any other gets the whole sample.
_FIRST, _SAMPLE = 96, 400
_WITHOUT_LANDMARKS, _TASK = 24, 12
# A figure of the whole sample counts from this many photos.
_ENOUGH = 16
# The median offset in eye distances. It is 0.03 to 0.05 for tables that fit.
_MOST_MEDIAN_OFFSET = 0.078
# The median pattern of eyes. It is 0.6 where they are, and 0 elsewhere.
_LEAST_MEDIAN_PATTERN = 0.15


@dataclass(frozen=True, slots=True)
class _Limits:
    """Two shares of misfits in the sample: above one every face is judged, and at the other the table is refused."""

    checks_each_face: float
    refused: float
    least_refused: int


# A detector mends what it finds. Without one, about 0.5% of good faces seem not to fit, and would be lost.
_WITH_DETECTOR, _WITHOUT = _Limits(0.01, 0.2, 12), _Limits(0.03, 0.08, 5)


@dataclass(frozen=True, slots=True)
class _Observation:
    # Red minus blue, where the skin is.
    redness: float | None
    # One of these two: how the given landmarks fit, or whether the detector found a face.
    verdict: Verdict | None
    found: bool | None
    size: tuple[int, int]


def check_source(plan: Plan, cropper: Cropper, options: BuildOptions, workers: Workers) -> Cropper:
    """Refuse a source that would give wrong crops. Where only some landmarks miss, the cropper will check each face."""
    faces, rng = plan.catalog.faces, np.random.default_rng(0)
    given = has(faces, LANDMARKS[0]) & ~are_rough(faces) & (cropper.options.detect != "always")
    wanted = plan.statuses == 0
    tabled, others = (np.flatnonzero(wanted & mask) for mask in (given, ~given))
    tabled = rng.choice(tabled, min(len(tabled), _SAMPLE), replace=False)
    others = rng.choice(others, min(len(others), _WITHOUT_LANDMARKS), replace=False)
    # A template is known to be a little off, and is used only where the user has asked for it.
    table = plan.catalog.landmark_file
    detector = cropper.detector
    if len(tabled):
        detector = (detector or detector_at_hand(options)) if table else None
    checker = replace(cropper, detector=detector)

    def look(rows: np.ndarray) -> list[_Observation]:
        sample = faces_of(faces.take(rows))
        tasks = ((checker, plan.catalog.root, sample[at : at + _TASK]) for at in range(0, len(sample), _TASK))
        return [observation for part in workers.map(_look, tasks) for observation in part]

    seen = look(np.concatenate([tabled[:_FIRST], others]))
    if any(each.verdict and not each.verdict.fits for each in seen):
        seen += look(tabled[_FIRST:])
    _check_faces(seen, plan.catalog.root)
    if options.colours is None:
        _check_colours(seen, plan.catalog.root)
    verdicts, limits = [each.verdict for each in seen if each.verdict], _WITH_DETECTOR if detector else _WITHOUT
    if table is None:
        verdicts = [Verdict(True, verdict.pattern) for verdict in verdicts]
    if problem := _problem(verdicts, limits):
        raise OcularshardsError(
            f"The landmarks in {table or 'the template'} do not fit the photos: {problem}. Were the photos "
            "resized, aligned or turned after the table was made? Use the originals, or --detect always. "
            "--no-check-landmarks uses them regardless."
        )
    if (misfits := sum(not verdict.fits for verdict in verdicts)) <= limits.checks_each_face * len(verdicts):
        return cropper
    fate = "detected again" if detector else "left out"
    log.warning("%s does not fit %d of %d photo(s) tried. Such faces are %s.", table, misfits, len(verdicts), fate)
    recorded = msgspec.structs.replace(cropper.options, detector=detector.name if detector else None)
    return replace(checker, options=recorded, checks_each_face=True)


def _look(task: tuple[Cropper, Path, list[Face]]) -> list[_Observation]:
    cropper, root, faces = task
    cv2.setNumThreads(0)

    async def observe(face: Face) -> _Observation | None:
        try:
            photo = Photo(face.read(root), face.file, swapped=cropper.swapped)
            size = photo.width, photo.height
            if cropper.detects(face):
                found = await cropper.detect(photo, face)
                return _Observation(found and _redness(photo, found.landmarks), None, found is not None, size)
            verdict = await check_landmarks(photo, face.landmarks, cropper.network) if face.landmarks else None
            # A picture without any pattern there, such as a test card, shows no skin.
            skin = verdict is None or verdict.pattern is not None
            return _Observation(_redness(photo, face.landmarks) if skin else None, verdict, None, size)
        except Rejected:
            return None

    return [seen for face in faces if (seen := run_alone(cropper.network, observe(face)))]


def _redness(photo: Photo, landmarks: tuple[float, ...] | list[float] | None) -> float:
    """Return red minus blue around the eyes, which no mask covers, or without landmarks in the whole picture."""
    view = Affine(photo.width / 16, 0, 0, 0, photo.height / 8, 0)
    if landmarks:
        left, right = complex(*landmarks[:2]), complex(*landmarks[2:4])
        view = Affine.similarity((right - left) / 15, left - 0.35j * (right - left))
    red, _, blue, _ = photo.warp(view, 16, 8, exact=False).mean(axis=(0, 1))
    return float(red - blue)


def _check_faces(seen: list[_Observation], root: Path) -> None:
    found = [each.found for each in seen if each.found is not None]
    if len(found) >= 4 and sum(found) < len(found) / 4:
        advice = mode(advice_without_face(*each.size) for each in seen if each.found is False)
        raise OcularshardsError(
            f"The detector finds a face in {sum(found)} of {len(found)} photos of {root}. "
            f"{advice} If most are meant to have no face, pass --no-check-landmarks."
        )


def _check_colours(seen: list[_Observation], root: Path) -> None:
    """Refuse blue skin. Skin of every tone is redder than it is blue, in all but coloured light."""
    redness = [each.redness for each in seen if each.redness is not None]
    blue = sum(value < -10 for value in redness)
    if len(redness) >= 8 and blue >= 0.8 * len(redness):
        raise OcularshardsError(
            f"The skin is blue in {blue} of {len(redness)} photos of {root}. Some unpackers swap red and blue: "
            "--colours bgr swaps them back. If the colours are true, pass --colours rgb."
        )


def _problem(verdicts: list[Verdict], limits: _Limits) -> str | None:
    misfits = sum(not verdict.fits for verdict in verdicts)
    if misfits >= max(limits.least_refused, limits.refused * len(verdicts)):
        return f"in {misfits} of {len(verdicts)} that were tried, the eyes are elsewhere"
    offsets = [verdict.offset for verdict in verdicts if verdict.offset is not None]
    if len(offsets) >= max(_ENOUGH, len(verdicts) / 2):
        off = median(offsets)
        return f"the eyes are off by a median {off:.0%} of their distance" if off > _MOST_MEDIAN_OFFSET else None
    patterns = [verdict.pattern for verdict in verdicts if verdict.pattern is not None]
    if len(patterns) >= max(_ENOUGH, len(verdicts) / 2) and median(patterns) < _LEAST_MEDIAN_PATTERN:
        return f"in most of {len(verdicts)} that were tried, there are no eyes at those places"
    return None


_LEAST, _SIDE_SAMPLE = 4, 12


def refuse_whole_faces(catalog: Catalog, options: BuildOptions, resolved: SetOptions) -> None:
    """Refuse a side from --labels or --pattern where the images may be faces, which also have a left and a right."""
    if catalog.content != "eyes" or options.format or options.side or not (options.labels or options.pattern):
        return
    if table := own_table(catalog.root):
        sign = f"they have landmarks in {table.name}"
    elif len(catalog.faces) < _LEAST or not (sign := _sign_in_pixels(catalog, options, resolved)):
        return
    raise OcularshardsError(
        f"{options.labels or '--pattern'} gives a side, which is for images of one eye, and those of {catalog.root} "
        f"seem to be whole faces: {sign}. For faces, give the side another name, such as view. "
        "For images of one eye, pass --format eyes."
    )


def _sign_in_pixels(catalog: Catalog, options: BuildOptions, resolved: SetOptions) -> str:
    """Return what shows that most of a sample are faces: the detector where it is at hand, or else their shape."""
    cropper = Cropper(resolved, detector_at_hand(options))
    rows = np.unique(np.linspace(0, len(catalog.faces) - 1, _SIDE_SAMPLE).astype(int))
    count = 0
    for face in faces_of(catalog.faces.take(rows)):
        try:
            photo = Photo(face.read(catalog.root))
            if cropper.network is None:
                count += photo.height > photo.width
            elif found := run_alone(cropper.network, cropper.detect(photo, face)):
                count += eyes_inside(photo, found.landmarks)
        except Rejected:
            continue
    sign = "the detector finds one in {}" if cropper.detector else "{} are higher than wide"
    return sign.format(f"{count} of {len(rows)} tried") if 3 * count > 2 * len(rows) else ""
