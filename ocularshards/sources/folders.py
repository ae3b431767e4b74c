"""A folder of photos or of eye images: a folder for each identity, or in any arrangement with labels."""

import re
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.options import LandmarkOptions
from ocularshards.progress import log
from ocularshards.sources import eyes
from ocularshards.sources.catalog import ATTRIBUTE, Catalog, Request
from ocularshards.sources.labelled import is_labelled, photo_folder, with_labels
from ocularshards.sources.readers.landmarks import attach, read_landmarks
from ocularshards.sources.readers.photos import list_photos

_TABLES = ("landmarks.csv", "landmarks.tsv", "landmarks.txt")
_SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation", "dev", "gallery", "probe", "query")
_PARTS = (*_SPLITS, "images", "imgs", "photos", "data")
_PACKINGS = ("faces", "aligned", "cropped", "dataset", "datasets", "folders", "records", "recordio", "tars", "shards")
# More folders than this are not the groups or parts of a set, unless each holds still more folders.
_MOST_GROUPS = 10
_MOST_PHOTOS_OF_ONE = 100
_LISTS = re.compile(r".*(identit|label|subject|person|people|anno|list|meta).*\.(txt|csv|tsv|json|xlsx|mat)", re.I)
# Words for occasions, views and equipment, which one person's folders are named by.
_OCCASION = re.compile(
    r"(?i)((day|week|month|year|session|sess?|visit|take|trial|shoot|video|vid|clip|cam|camera|device|distance|pose)"
    r"[ _-]?[\da-z]?\d*|left|right|l|r|front|frontal|profile|side|indoors?|outdoors?|(un)?masked|(no[ _-]?)?glasses"
    r"|rgb|nir|vis|ir|enrol+(ment)?|verification|(19|20)\d\d([ _-]\d\d){1,2}.*|" + "|".join(_PARTS) + ")"
)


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


def dataset_name(path: Path, *, aligned: bool = False) -> str:
    """The folder's name, or its parent's for the likes of cfp/train. Aligned sets have more names that say nothing."""
    names = [name.lower() for name in reversed(path.resolve().parts)]
    return next((name for name in names if name not in _PARTS and not (aligned and name in _PACKINGS)), names[0])


def identity_folders(request: Request, format_name: str) -> pa.Table:
    """The photos of a folder that holds a folder for each identity. Where that is in doubt, the user must say so."""
    folder = request.path
    photos = list_photos(folder)
    tops = {name.lower() for name in pc.unique(photos["identity"]).to_pylist()} - {""}
    if not tops:
        raise OcularshardsError(
            f"{folder} has photos but no identities. Put each person's photos in a folder, "
            "or say who is who with --labels or --pattern."
        )
    if tops <= {*_PARTS}:
        raise OcularshardsError(
            f"{folder} holds {', '.join(sorted(tops))}, which are not identities. Name the folder that holds those."
        )
    # A cover picture or a contact sheet beside the folders belongs to nobody.
    strays = photos["file"].filter(pc.equal(photos["identity"], ""))
    if len(strays):
        log.warning("Left out %d photo(s) in no identity's folder, such as %s.", len(strays), strays[0])
    photos = photos.filter(pc.not_equal(photos["identity"], ""))
    if request.options.format in (None, "eyes") and (doubt := _doubt(photos, folder)):
        top = photos["identity"][0].as_py()
        settle = f"--format {format_name}" if request.options.format is None else "--pattern '(?P<identity>[^/]+)/'"
        raise OcularshardsError(f"{doubt} If each folder like {top} is one person, pass {settle}.")
    return photos


def _doubt(photos: pa.Table, folder: Path) -> str | None:
    """Why the top folders may be something other than people."""
    tops = pc.unique(photos["identity"]).to_pylist()
    places = pc.struct_field(pc.extract_regex(photos["source"], "^(?P<place>[^/]+/[^/]+)/"), "place")
    inner = pc.unique(places.drop_null()).to_pylist() if 2 * places.null_count < len(places) else []
    names = {place.partition("/")[2] for place in inner}
    occasions = 2 * sum(bool(_OCCASION.fullmatch(name)) for name in names) > len(names)
    # Folders like female/ann and male/bob, or masked/ann and unmasked/ann, as against ann/day1 and bob/day1.
    if len(inner) > len(tops) and not occasions and len(tops) <= max(_MOST_GROUPS, len(inner) / len(tops)):
        where = f"name {folder / tops[0]}" if len(tops) == 1 else "put them in one folder and name that"
        return f"The photos of {folder} lie in folders like {inner[0]}. If the inner folders are the people, {where}."
    if len(tops) > _MOST_GROUPS:
        return None
    if splits := [top for top in tops if top.lower() in _SPLITS]:
        return f"{folder / splits[0]} looks like a part of a set, and not like a person. Name the folder of the people."
    lists = sorted(path.name for path in folder.iterdir() if _LISTS.fullmatch(path.name))
    if len(tops) == 1 and (lists or len(photos) > _MOST_PHOTOS_OF_ONE):
        listed = f" {lists[0]} may say who is who, and --labels reads such a list." if lists else ""
        return f"All photos of {folder} lie in {tops[0]}.{listed} Put each person's photos in a folder."
    if listed_identities := [name for name in lists if "identit" in name.lower()]:
        return f"{folder / listed_identities[0]} may say who is who. If so, pass it with --labels."
    return None


def read(request: Request) -> Catalog:
    options, name = request.options, dataset_name(request.path)
    folder = photo_folder(request.path, options)
    photos = with_labels(list_photos(folder), options) if is_labelled(options) else identity_folders(request, "folders")
    if shows_eyes(photos, options):
        catalog = eyes.catalog_of(name, folder, photos, options)
    else:
        # For a photo of a face, a column of that name is one more attribute.
        photos = photos.rename_columns({"face": f"{ATTRIBUTE}face"} if "face" in photos.column_names else {})
        faces, table = with_landmarks(photos, own_table(request.path) or own_table(folder), options)
        catalog = Catalog(name, folder, faces, landmark_file=table)
    return replace(catalog, is_labelled=is_labelled(options) or options.side is not None)


def shows_eyes(photos: pa.Table, options: LandmarkOptions) -> bool:
    """A side says so too."""
    has_sides = options.side is not None or "side" in photos.column_names
    if has_sides and options.format not in (None, "eyes"):
        raise OcularshardsError(f"A side is for images of one eye, and not for --format {options.format}.")
    return has_sides or options.format == "eyes"
