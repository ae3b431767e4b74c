"""A folder for each identity, with or without a landmark table."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.options import LandmarkOptions
from ocularshards.progress import log
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.landmarks import attach, read_landmarks
from ocularshards.sources.photos import list_photos

_TABLES = ("landmarks.csv", "landmarks.tsv", "landmarks.txt")
_SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation", "dev", "gallery", "probe", "query")
_PARTS = (*_SPLITS, "images", "imgs", "photos", "data")
_MOST_GROUPS = 10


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
    if len(loose := photos["file"].filter(pc.equal(photos["identity"], ""))):
        log.warning("Left out %d photo(s) in no identity's folder, such as %s.", len(loose), loose[0])
    return photos.filter(pc.not_equal(photos["identity"], ""))


def _refuse_groups(photos: pa.Table, folder: Path) -> None:
    """Folders like female/ann and male/bob. Those of sessions, as in ann/day1 and bob/day1, tend to share names."""
    tops = pc.unique(photos["identity"]).to_pylist()
    if len(tops) > _MOST_GROUPS:
        return
    places = pc.extract_regex(photos["source"], "^(?P<place>[^/]+/[^/]+)/")
    inner = [] if places.null_count else pc.unique(pc.struct_field(places, "place")).to_pylist()
    if len({place.partition("/")[2] for place in inner}) == len(inner) >= 2 * len(tops):
        raise OcularshardsError(
            f"All photos of {folder} lie in folders like {inner[0]}. If those are the people, put them in one folder "
            f"and name that. If {tops[0]} is one person, pass --format folders."
        )


def read(request: Request) -> Catalog:
    photos = identity_folders(request.path)
    if request.options.format is None:
        _refuse_groups(photos, request.path)
    faces, table = with_landmarks(photos, own_table(request.path), request.options)
    return Catalog("folders", dataset_name(request.path), request.path, faces, landmark_file=table)
