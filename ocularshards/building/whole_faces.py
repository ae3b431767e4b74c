"""Telling photos of whole faces from images of one eye, where only a column named side says which they are."""

import numpy as np

from ocularshards.building.cropper import Cropper
from ocularshards.building.detectors import detector_at_hand
from ocularshards.cropping.crops import eyes_inside
from ocularshards.cropping.detector.batching import run_alone
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected
from ocularshards.errors import OcularshardsError
from ocularshards.options import BuildOptions
from ocularshards.shards.manifest import SetOptions
from ocularshards.sources.catalog import Catalog, faces_of
from ocularshards.sources.folders import own_table

_LEAST, _SAMPLE = 4, 12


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
        "For eyes, pass --format eyes."
    )


def _sign_in_pixels(catalog: Catalog, options: BuildOptions, resolved: SetOptions) -> str:
    """Return what shows that most of a sample are faces: the detector where it is at hand, or else their shape."""
    cropper = Cropper(resolved, detector_at_hand(options))
    rows = np.unique(np.linspace(0, len(catalog.faces) - 1, _SAMPLE).astype(int))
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
