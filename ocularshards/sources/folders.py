"""A folder for each identity, with or without a landmark table."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.options import LandmarkOptions
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.landmarks import attach, read_landmarks
from ocularshards.sources.photos import list_photos

_TABLES = ("landmarks.csv", "landmarks.tsv", "landmarks.txt")
_PARTS = ("train", "test", "val", "validation", "dev", "images", "imgs", "photos", "data")


def own_table(folder: Path) -> Path | None:
    files = {path.name.lower(): path for path in folder.iterdir() if path.name.lower() in _TABLES}
    return next((files[name] for name in _TABLES if name in files), None)


def with_landmarks(photos: pa.Table, own: Path | None, options: LandmarkOptions) -> tuple[pa.Table, Path | None]:
    """The photos with the table that the user gave, else with the source's own, and that table's path."""
    if options.landmarks is not None:
        # A table from elsewhere may well cover more than this source has.
        path = Path(options.landmarks)
        return attach(photos, read_landmarks(path), path, Status.not_in_source), path
    return (photos, None) if own is None else (attach(photos, read_landmarks(own), own, Status.missing_photo), own)


def dataset_name(path: Path) -> str:
    """The folder's name, or its parent's for the likes of cfp/train."""
    names = [name.lower() for name in reversed(path.resolve().parts)]
    return next((name for name in names if name not in _PARTS), names[0])


def identity_folders(folder: Path) -> pa.Table:
    """The photos of a folder that holds a folder for each identity."""
    photos = list_photos(folder)
    tops = {name.lower() for name in pc.unique(photos["identity"]).to_pylist()} - {""}
    if not tops:
        raise OcularshardsError(f"{folder} has photos but no identities. Put each person's photos in a folder.")
    if tops <= {*_PARTS}:
        raise OcularshardsError(
            f"{folder} holds {', '.join(sorted(tops))}, which are not identities. Name the folder that holds those."
        )
    # A cover picture or a contact sheet beside the folders belongs to nobody.
    return photos.filter(pc.not_equal(photos["identity"], ""))


def read(request: Request) -> Catalog:
    faces, table = with_landmarks(identity_folders(request.path), own_table(request.path), request.options)
    return Catalog("folders", dataset_name(request.path), request.path, faces, landmark_file=table)
