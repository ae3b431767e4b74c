"""Faces of 112×112 that are aligned to insightface's template, as those of MS1M are."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.cropping.geometry import LANDMARKS, TEMPLATE, TEMPLATE_SIDE
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected
from ocularshards.sources.catalog import Catalog, Face, Request, faces_of
from ocularshards.sources.filters import PAPER_FILTERS
from ocularshards.sources.folders import dataset_name, with_landmarks
from ocularshards.sources.readers.columns import constant

# Those of the RetinaFace-cleaned MS1M.
IDENTITIES = 93_431
# The template's eyes are 35 px apart, so a filter on size would drop every face.
_FILTERS = replace(PAPER_FILTERS, min_eye_distance=0.0)


def with_template(catalog: Catalog, request: Request, sizes: set[tuple[int, int]]) -> Catalog:
    """The catalog with its name and the user's landmarks. Without those, aligned faces get the template."""
    faces, table = with_landmarks(catalog.faces, None, request.options)
    if sizes != {(TEMPLATE_SIDE, TEMPLATE_SIDE)}:
        return replace(catalog, dataset=catalog.dataset or _name(catalog, request), faces=faces, landmark_file=table)
    if table is None:
        for name, value in zip(LANDMARKS, TEMPLATE, strict=True):
            faces = faces.append_column(name, pa.array(np.full(len(faces), value, np.float32)))
        faces = faces.append_column("origin", constant("template", len(faces)))
    return Catalog(_name(catalog, request), catalog.root, faces, "aligned faces", _FILTERS, landmark_file=table)


def _name(catalog: Catalog, request: Request) -> str:
    """Such sets all number their identities from 0, so only the very set may share MS1M's name."""
    if pc.count_distinct(catalog.faces["identity"]).as_py() == IDENTITIES:
        return "ms1m"
    if request.path.is_dir():
        return dataset_name(request.path, aligned=True)
    # A file that is not train.rec may be one of several sets in its folder.
    stem = request.path.name.partition(".")[0].lower()
    return dataset_name(request.path.absolute().parent / ("" if stem.isdigit() else stem), aligned=True)


def sample_sizes(catalog: Catalog) -> set[tuple[int, int]]:
    rows = np.unique(np.linspace(0, len(catalog.faces) - 1, 16).astype(int))
    return image_sizes(faces_of(catalog.faces.take(rows)), catalog.root)


def image_sizes(faces: list[Face], root: Path) -> set[tuple[int, int]]:
    sizes = set()
    for face in faces:
        try:
            photo = Photo(face.read(root))
        except Rejected:
            continue
        sizes.add((photo.width, photo.height))
    return sizes
