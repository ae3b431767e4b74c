"""Faces of 112×112 that are aligned to insightface's template, as those of MS1M are."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.cropping.geometry import LANDMARKS, TEMPLATE, TEMPLATE_SIDE
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected
from ocularshards.sources.catalog import PAPER_FILTERS, Catalog, Face, Request, faces_of
from ocularshards.sources.folders import PACKINGS, PARTS, SPLITS, dataset_name, with_landmarks
from ocularshards.tables.text import constant

# Those of the RetinaFace-cleaned MS1M.
IDENTITIES = 93_431
# The template's eyes are 35 px apart, so a filter on size would drop every face.
_FILTERS = replace(PAPER_FILTERS, min_eye_distance=0.0)
# The last number in a name such as train-0001.tar, or the first in train-0001-of-0064.tar.
SHARD_NUMBER = re.compile(r"\d+(?=(-of-\d+)?\D*$)")


def with_template(
    catalog: Catalog, request: Request, sizes: set[tuple[int, int]], containers: Sequence[Path] = ()
) -> Catalog:
    """Return the catalog with its name and the user's landmarks. Without those, aligned faces get the template.

    `containers` are the files, if any, whose class numbers are the identities.
    """
    faces, table = with_landmarks(catalog.faces, None, request.options)
    is_aligned = sizes == {(TEMPLATE_SIDE, TEMPLATE_SIDE)}
    # Such sets all number their identities from 0, so only the very set may share MS1M's name.
    if catalog.dataset and not is_aligned:
        name = _with_split(catalog.dataset, containers)
    elif pc.count_distinct(catalog.faces["identity"]).as_py() == IDENTITIES:
        name = "ms1m"
    else:
        name = _with_split(_name(request.path), containers)
    if not is_aligned:
        return replace(catalog, dataset=name, faces=faces, landmark_file=table)
    if table is None:
        for column, value in zip(LANDMARKS, TEMPLATE, strict=True):
            faces = faces.append_column(column, pa.array(np.full(len(faces), value, np.float32)))
        faces = faces.append_column("origin", constant("template", len(faces)))
    return Catalog(name, catalog.root, faces, "aligned faces", _FILTERS, landmark_file=table)


def _name(path: Path) -> str:
    if not path.is_file():
        return dataset_name(path if path.is_dir() else path.parent, aligned=True)
    # A file that is not train.rec may be one of several sets in its folder.
    stem = path.name.partition(".")[0].lower()
    return dataset_name(path.absolute().parent / ("" if stem.isdigit() else stem), aligned=True)


def series_of(container: Path) -> str:
    """Return a file's name without its shard's number and its suffix: train, for train-0001.tar."""
    stem = container.name.lower().removesuffix(".gz").rpartition(".")[0] or container.name.lower()
    return " ".join(_words(SHARD_NUMBER.sub("", stem, count=1)))


def _with_split(name: str, containers: Sequence[Path]) -> str:
    """Add the split to a set's name, as in glint-val: sets of one name share identities, and splits count from 0."""
    if not containers:
        return name
    first, own = containers[0].absolute(), {*map(series_of, containers)}
    above = takewhile(lambda folder: folder in PARTS + PACKINGS, (folder.name.lower() for folder in first.parents))
    words = [folder for folder in above if folder in SPLITS]
    beside = {series_of(file) for file in first.parent.glob(f"[!.]*{first.suffix}")}
    if len(own) == 1 and (own < beside or own <= {*SPLITS}):
        words += own.pop().split()
    known = {"train", "training", *_words(name)}
    return "-".join([name, *dict.fromkeys(word for word in words if word not in known)])


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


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
