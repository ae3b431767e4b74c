"""A folder of photos or of eye images: a folder for each identity, or in any arrangement with labels."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.files import local_path
from ocularshards.base.progress import log
from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.options import LandmarkOptions
from ocularshards.sources.catalog import ATTRIBUTE, Catalog, Request
from ocularshards.sources.photos import list_photos, sole_subfolder
from ocularshards.tables import names
from ocularshards.tables.labels import match_pattern, read_labels
from ocularshards.tables.landmarks import attach, read_landmarks
from ocularshards.tables.names import one_spelling

_TABLES = ("landmarks.csv", "landmarks.tsv", "landmarks.txt")
SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation", "dev", "gallery", "probe", "query")
PARTS = (*SPLITS, "images", "imgs", "photos", "data")
PACKINGS = ("faces", "aligned", "cropped", "dataset", "datasets", "folders", "records", "recordio", "tars", "shards")
# More folders than this are not the groups or parts of a set, unless each holds still more folders.
_MOST_GROUPS = 10
_MOST_PHOTOS_OF_ONE = 100
_LISTS = re.compile(r".*(identit|label|subject|person|people|anno|list|meta).*\.(txt|csv|tsv|json|xlsx|mat)", re.I)
# Words for occasions, views and equipment, which one person's folders are named by.
_OCCASION = re.compile(
    r"(?i)((day|week|month|year|session|sess?|visit|take|trial|shoot|video|vid|clip|cam|camera|device|distance|pose)"
    r"[ _-]?[\da-z]?\d*|left|right|l|r|front|frontal|profile|side|indoors?|outdoors?|(un)?masked|(no[ _-]?)?glasses"
    r"|rgb|nir|vis|ir|enrol+(ment)?|verification|(19|20)\d\d([ _-]\d\d){1,2}.*|" + "|".join(PARTS) + ")"
)
# Words for the pieces and copies of a set, which may be numbered, and for its kinds of photos.
_PIECES = {
    *(PARTS + PACKINGS),
    *("part", "batch", "chunk", "fold", "split", "set", "subset", "vol", "volume", "disc", "disk", "cd", "dvd"),
    *("image", "img", "pictures", "pics", "frames", "raw", "original", "originals", "resized", "thumbnails", "align"),
}
_KINDS = {"mask", "with", "without", "male", "female", "men", "women", "real", "fake", "known", "unknown", "unsorted"}
# A folder holds several people if its files are numbered under so many names: its own, or those of other folders too.
_MANY_OWN_NAMES, _MANY_NAMES = 4, 16


def own_table(folder: Path) -> Path | None:
    files = {path.name.lower(): path for path in folder.iterdir() if path.name.lower() in _TABLES}
    return next((files[name] for name in _TABLES if name in files), None)


def with_landmarks(photos: pa.Table, own: Path | None, options: LandmarkOptions) -> tuple[pa.Table, Path | None]:
    """Return the photos with the table that the user gave, else with the source's own, and that table's path."""
    if options.landmarks is not None:
        # A table from elsewhere may well cover more than this source has.
        path = Path(options.landmarks)
        return attach(photos, read_landmarks(path), path, Status.not_in_source), path
    return (photos, None) if own is None else (attach(photos, read_landmarks(own), own, Status.missing_photo), own)


def dataset_name(path: Path, *, aligned: bool = False) -> str:
    """Return the folder's name, or its parent's for the likes of cfp/train. Aligned sets have more such names."""
    names = [name.lower() for name in reversed(path.resolve().parts)]
    return next((name for name in names if name not in PARTS and not (aligned and name in PACKINGS)), names[0])


def identity_folders(request: Request, format_name: str) -> pa.Table:
    """Return the photos of a folder that holds a folder for each identity, and refuse where that is in doubt."""
    folder = request.path
    photos = list_photos(folder)
    tops = {name.lower() for name in pc.unique(photos["identity"]).to_pylist()} - {""}
    if not tops:
        raise OcularshardsError(
            f"{folder} has photos but no identities. Put each person's photos in a folder, "
            "or say who is who with --labels or --pattern."
        )
    if tops <= {*PARTS}:
        raise OcularshardsError(
            f"{folder} holds {', '.join(sorted(tops))}, which are not identities. Name the folder that holds those, "
            "or say who is who with --labels or --pattern."
        )
    # A cover picture or a contact sheet beside the folders belongs to nobody.
    strays = photos["file"].filter(pc.equal(photos["identity"], ""))
    photos = photos.filter(pc.not_equal(photos["identity"], ""))
    options = request.options
    if options.format in (None, "eyes") and (doubt := _doubt(photos, len(strays), folder)):
        top, shows_faces = photos["identity"][0].as_py(), options.format is None and options.side is None
        settle = f"--format {format_name}" if shows_faces else "--pattern '(?P<identity>[^/]+)/'"
        raise OcularshardsError(f"{doubt} If each folder like {top} is one person, pass {settle}.")
    if len(strays):
        log.warning("Left out %d photo(s) in no identity's folder, such as %s.", len(strays), strays[0])
    return photos


def _doubt(photos: pa.Table, strays: int, folder: Path) -> str | None:
    """Return why the top folders may be something other than people."""
    tops, say_who = pc.unique(photos["identity"]).to_pylist(), "Say who is who with --labels or --pattern."
    if strays >= max(3, len(photos)):
        return f"{strays:,} photos of {folder} lie in no folder, and only {len(photos):,} in folders. {say_who}"
    places = pc.struct_field(pc.extract_regex(photos["source"], "^(?P<place>[^/]+/[^/]+)/"), "place")
    inner = pc.unique(places.drop_null()).to_pylist() if 2 * places.null_count < len(places) else []
    names = {place.partition("/")[2] for place in inner}
    occasions = 2 * sum(bool(_OCCASION.fullmatch(name)) for name in names) > len(names)
    # Folders like female/ann and male/bob, or masked/ann and unmasked/ann, as against ann/day1 and bob/day1.
    if len(inner) > len(tops) and not occasions and len(tops) <= max(_MOST_GROUPS, len(inner) / len(tops)):
        where = f"name {folder / tops[0]}" if len(tops) == 1 else "put them in one folder and name that"
        return f"The photos of {folder} lie in folders like {inner[0]}. If the inner folders are the people, {where}."
    # img2dataset writes such a file beside the folder of each shard.
    if _are_pieces(tops) or (folder / f"{tops[0]}_stats.json").exists():
        return f"{folder} holds {', '.join(tops[:3])}, which look like parts of a set and not like people. {say_who}"
    if len(tops) > _MOST_GROUPS:
        return None
    if parts := [top for top in tops if top.lower() in _PIECES | _KINDS]:
        return (
            f"{folder / parts[0]} looks like a part of a set, and not like a person. Name a folder of people alone. "
            f"{say_who}"
        )
    lists = sorted(path.name for path in folder.iterdir() if _LISTS.fullmatch(path.name))
    if len(tops) == 1 and (lists or len(photos) > _MOST_PHOTOS_OF_ONE):
        listed = f" {lists[0]} may say who is who, and --labels reads such a list." if lists else ""
        return f"All photos of {folder} lie in {tops[0]}.{listed} Put each person's photos in a folder."
    if listed_identities := [name for name in lists if "identit" in name.lower()]:
        return f"{folder / listed_identities[0]} may say who is who. If so, pass it with --labels."
    series = [_numbered_names(photos.filter(pc.equal(photos["identity"], top)), top) for top in tops]
    # Names that every person has, such as smile and frown, are in several folders.
    uses = Counter(words for names in series for words in names)
    own = [sum(uses[words] == 1 for words in names) for names in series]
    if 2 * sum(count >= _MANY_OWN_NAMES for count in own) > len(tops) or min(map(len, series)) >= _MANY_NAMES:
        examples = ", ".join(islice(max(series, key=len).values(), 3))
        return f"The files in one folder of {folder} seem to be named after several people: {examples}. {say_who}"
    return None


def _are_pieces(names: list[str]) -> bool:
    """Return whether folders are named like part1 and part2, images and aligned images, or left and right."""

    def words(name: str) -> set[str]:
        return {word.lower() for word in re.findall(r"[A-Z]?[^\W\dA-Z_]+|[A-Z]+(?![a-z])", name)}

    # Numbered kinds, such as male_01, are people.
    pieces = _PIECES if re.search(r"\d", names[0]) else _PIECES | _KINDS
    has_piece = not pieces.isdisjoint(words(names[0]) | words(names[-1]))
    differ_in_pieces = has_piece and all(words(name) - pieces == words(names[0]) - pieces for name in names)
    return len(names) > 1 and (differ_in_pieces or all(map(_OCCASION.fullmatch, names)))


def _numbered_names(photos: pa.Table, top: str) -> dict[frozenset[str], str]:
    """Return the names under which many of a folder's files are numbered, as Ann_Lee_0001 is under Ann_Lee.

    Each is keyed by the words that tell it from the rest. Occasions, dates and the folder's own name do not count.
    """
    sample = photos["source"][:2000].to_pylist()
    counts = Counter(re.sub(r"[\W_]*\d+\D{0,2}$", "", source.rpartition("/")[2]) for source in sample)
    of_one = re.compile(rf"(?i)(19|20)\d\d\W?[01]\d|^{re.escape(top)}(?![a-z])|^$")
    words = {name: frozenset(re.findall(r"[^\W_]+", name)) for name, count in counts.items() if count > 1}
    names = [name for name in words if not of_one.search(name) and not any(map(_OCCASION.fullmatch, words[name]))]
    if 3 * sum(counts[name] for name in names) <= len(sample):
        return {}
    common = frozenset.intersection(*words.values())
    return {words[name] - common: name for name in names}


def read(request: Request) -> Catalog:
    options, name = request.options, dataset_name(request.path)
    folder = photo_folder(request.path, options)
    photos = with_labels(list_photos(folder), options) if is_labelled(options) else identity_folders(request, "folders")
    if shows_eyes(photos.column_names, options):
        catalog = catalog_of(name, folder, photos, options)
    else:
        # For a photo of a face, a column of that name is one more attribute.
        photos = photos.rename_columns({"face": f"{ATTRIBUTE}face"} if "face" in photos.column_names else {})
        faces, table = with_landmarks(photos, own_table(request.path) or own_table(folder), options)
        catalog = Catalog(name, folder, faces, landmark_file=table)
    return replace(catalog, is_labelled=is_labelled(options) or options.side is not None)


def shows_eyes(columns: Collection[str], options: LandmarkOptions) -> bool:
    """Return whether the images are of one eye, as --format, --side or a column of sides says."""
    has_sides = options.side is not None or "side" in columns
    if has_sides and options.format not in (None, "eyes"):
        raise OcularshardsError(f"A side is for images of one eye, and not for --format {options.format}.")
    return has_sides or options.format == "eyes"


def is_labelled(options: LandmarkOptions) -> bool:
    return options.labels is not None or options.pattern is not None


def photo_folder(folder: Path, options: LandmarkOptions) -> Path:
    """Return the folder that a table's names start from: this one, or the one inside it that has all the photos."""
    while options.labels is not None and (inner := sole_subfolder(folder)):
        folder = inner
    return folder


def with_labels(
    photos: pa.Table, options: LandmarkOptions, paths: list[str] | None = None, *, need_identities: bool = True
) -> pa.Table:
    """Return `photos` with `identity`, any `side` and `face`, the attributes, and a status if they lack a label."""
    if options.labels is not None and options.pattern is not None:
        raise OcularshardsError("Give either --labels or --pattern.")
    if options.labels is not None:
        labels, origin = _rows_for(photos, local_path(options.labels)), f"{options.labels} has no column"
    else:
        labels, origin = (
            match_pattern(str(options.pattern), paths or photos["file"].to_pylist()),
            "--pattern has no group",
        )
    if need_identities and "identity" not in labels.column_names:
        raise OcularshardsError(f"{origin} named identity.")
    for name in labels.column_names:
        if name == "identity":
            # The plan does this for every source. Here a refusal can name the table, and the eyes are yet to be paired.
            identities = one_spelling(labels[name], pc.unique(labels[name]), str(options.labels or "--pattern"))
            photos = photos.drop_columns(name).append_column(name, identities)
        elif name != "file":
            photos = photos.append_column(name if name in ("side", "face") else ATTRIBUTE + name, labels[name])
    if not need_identities:
        return photos
    unnamed = np.asarray(pc.equal(photos["identity"], ""))
    return photos.append_column("status", pa.array(np.where(unnamed, Status.no_label, Status.kept), pa.uint8()))


def _rows_for(photos: pa.Table, path: Path) -> pa.Table:
    """Return the table's row for each photo, or an empty one."""
    table = read_labels(path)
    # A row may be there twice.
    table = table.group_by(table.column_names, use_threads=False).aggregate([])
    found = np.asarray(names.find(table["file"], photos["source"]).fill_null(-1))
    matched = np.flatnonzero(found >= 0)
    if not len(matched):
        raise OcularshardsError(
            f"No row of {path} names a photo of the source: its first name is {table['file'][0].as_py()!r}, "
            f"and the first photo is {photos['file'][0].as_py()!r}."
        )
    twice = np.bincount(found[matched]) > 1
    if twice.any():
        raise OcularshardsError(f"{path} has two different rows for {photos['file'][int(twice.argmax())].as_py()}.")
    if absent := len(table) - len(matched):
        example = table["file"][int(np.argmin(found))].as_py()
        log.warning("%s names %s photo(s) that the source lacks, such as %s.", path, f"{absent:,}", example)
    rows = np.full(len(photos), -1)
    rows[found[matched]] = matched
    table = table.take(pa.array(rows, mask=rows < 0))
    return pa.table({name: table[name].fill_null("") for name in table.column_names})


def catalog_of(dataset: str, root: Path, images: pa.Table, options: LandmarkOptions) -> Catalog:
    """Return the catalog of eye images, whose `side` may be a word or a letter, and whose `face` may be a name."""
    if options.side and "side" in images.column_names:
        raise OcularshardsError("--side is for images whose labels give no side.")
    written = images["side"] if "side" in images.column_names else pa.repeat(options.side or "", len(images))
    sides = _sides(written, images, options)
    # An image with no name for its face is a face of its own.
    faces = images["source"]
    if "face" in images.column_names:
        named = pc.binary_join_element_wise(images["identity"], images["face"], "\0")
        faces = pc.if_else(pc.equal(images["face"], ""), faces, named)
    numbers = np.asarray(pc.rank(faces, tiebreaker="dense"), np.int32) - 1
    images = images.drop_columns([name for name in ("side", "face") if name in images.column_names])
    images = images.append_column("side", sides).append_column("face", pa.array(numbers))
    # The eyes of a face are neighbours in a set's index.
    images = images.take(np.argsort(numbers, kind="stable"))
    _refuse_doubles(images)
    return Catalog(dataset, root, images, content="eyes")


def _sides(written: pa.Array, images: pa.Table, options: LandmarkOptions) -> pa.Array:
    left, right = ("l", "r") if options.left_letter == "L" else ("r", "l")
    meanings = {"left": "left", "right": "right", left: "left", right: "right", "": "unknown", "unknown": "unknown"}
    places = pc.index_in(pc.utf8_lower(written), pa.array(meanings.keys(), pa.string()))
    if places.null_count:
        row = pc.index(places.is_null(), True).as_py()
        raise OcularshardsError(
            f"The side of {images['source'][row].as_py()} is {written[row].as_py()!r}, not left, right, L, R or empty."
        )
    return pa.array(meanings.values(), pa.string()).take(places)


def _refuse_doubles(images: pa.Table) -> None:
    places = 2 * np.asarray(images["face"]) + np.asarray(pc.equal(images["side"], "right"))
    doubled = np.flatnonzero(np.bincount(places)[places] > 1)
    if len(doubled):
        first, second = images["source"].take(np.flatnonzero(places == places[doubled[0]])[:2]).to_pylist()
        raise OcularshardsError(f"{first} and {second} have the same face, and are not its left eye and its right.")
