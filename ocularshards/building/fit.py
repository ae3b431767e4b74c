"""Whether a table's landmarks fit the photos. Resized and re-cropped copies of a data set keep its names."""

from pathlib import Path

import numpy as np

from ocularshards.building.plan import Plan
from ocularshards.cropping.crops import eyes_inside
from ocularshards.cropping.geometry import LANDMARKS, eye_strip
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected
from ocularshards.errors import OcularshardsError
from ocularshards.sources.catalog import Face, are_rough, faces_of, has

_SIDE = 33
_ROUND, _MOST = 24, 192


def check_fit(plan: Plan) -> None:
    """Look at a sample: in photos that fit, nearly every eye is darker than the skin below it and between the two."""
    faces = plan.catalog.faces
    rows = np.flatnonzero((plan.statuses == 0) & has(faces, LANDMARKS[0]) & ~are_rough(faces))
    rows = np.random.default_rng(0).choice(rows, min(len(rows), _MOST), replace=False)
    contrasts: list[float | None] = []
    for start in range(0, len(rows), _ROUND):
        for face in faces_of(faces.take(rows[start : start + _ROUND])):
            try:
                contrasts.append(eye_contrast(face, plan.catalog.root))
            except Rejected:
                continue
        if not (problem := _problem(contrasts)) and sum(c is not None and c > 0 for c in contrasts) >= 0.95 * len(
            contrasts
        ):
            return
    if len(rows) and problem:
        table = plan.catalog.landmark_file or "MS1M's template"
        raise OcularshardsError(
            f"The landmarks in {table} do not fit the photos: {problem}. Were the photos resized, "
            "cropped or turned after the table was made? Use the originals, or --detect always. "
            "--no-check-landmarks builds the set regardless."
        )


def eye_contrast(face: Face, root: Path) -> float | None:
    """How much darker the lighter eye is than the cheeks and the nose's bridge; None outside the photo."""
    photo, landmarks = Photo(face.read(root)), face.landmarks or []
    if not eyes_inside(photo, landmarks):
        return None
    grey = photo.warp(eye_strip(landmarks, _SIDE, _SIDE), 2 * _SIDE, _SIDE, exact=False)[..., :3].mean(axis=2)
    eyes = grey[14:19, 13:20].mean(), grey[14:19, 46:53].mean()
    cheeks, bridge = (grey[27:, 10:23].mean() + grey[27:, 43:56].mean()) / 2, grey[12:24, 30:36].mean()
    return float(min(cheeks, bridge) - max(eyes))


def _problem(contrasts: list[float | None]) -> str | None:
    outside = contrasts.count(None)
    if outside > max(2, 0.1 * len(contrasts)):
        return f"in {outside} of {len(contrasts)} that were tried, the eyes lie outside the photo"
    # Flat or noisy pictures, such as test patterns, give no evidence either way.
    votes = [contrast > 0 for contrast in contrasts if contrast is not None and abs(contrast) > 3]
    if len(votes) >= max(16, len(contrasts) / 2) and np.mean(votes) < 0.7:
        return f"in {votes.count(False)} of {len(contrasts)} that were tried, there are no eyes at those places"
    return None
