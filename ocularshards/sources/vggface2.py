"""VGGFace2, unpacked in any of its usual layouts or still in its downloads."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.progress import log
from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.sources import archives
from ocularshards.sources.catalog import PAPER_FILTERS, Catalog, Filters, Request
from ocularshards.sources.folders import own_table
from ocularshards.sources.photos import kind_of, list_photos, subfolders
from ocularshards.tables import names
from ocularshards.tables.landmarks import attach, read_boxes, read_landmarks
from ocularshards.tables.text import TextTable

_IDENTITY = re.compile(r"n\d{6}")
_PART = re.compile(r"(?:vgg-?face2?[_-])?(train|test|val)(?:\.tar\.gz|\.tgz|\.tar)?", re.IGNORECASE)
_CONTAINER = re.compile(r"data|meta|dev|vgg-?face2?.*", re.IGNORECASE)


def recognises(path: Path) -> bool:
    if path.is_file():
        return _is_download(path)
    return path.is_dir() and (_holds_identities(path) or any(_parts(path)))


def read(request: Request) -> Catalog:
    options = request.options
    if options.pose_list is not None and options.split != "pose":
        raise OcularshardsError("--pose-list is for --split pose.")
    # The Pose protocol counts every face of its list.
    filters = Filters() if options.split == "pose" else PAPER_FILTERS
    part, photos_at = _locate(request.path, options.split)
    split = options.split or part
    log.info("Reading VGGFace2's %s split from %s.", split, photos_at)
    nearby = list(dict.fromkeys(_nearby(request.path, photos_at)))
    own = _table(nearby, f"loose_landmark_{part}.csv", request) if options.landmarks is None else None
    if own is None and photos_at.is_dir():
        own = own_table(photos_at)
    path = Path(options.landmarks) if options.landmarks is not None else own
    listed = read_list(_pose_list(nearby, request)) if split == "pose" else None

    with ThreadPoolExecutor(1) as thread:
        listing = thread.submit(list_photos, photos_at) if photos_at.is_dir() else None
        table = None if path is None else read_landmarks(path)
    if listing is not None:
        root, faces = photos_at, listing.result()
    else:
        unwanted = []
        if table is not None and options.detect != "always":
            unwanted = table["source"].filter(filters.under(options).statuses(table) != Status.kept).to_pylist()
        root, faces = request.scratch, archives.spool_photos(photos_at, request.scratch, unwanted)
    if table is not None and path is not None:
        absent = Status.missing_photo if options.landmarks is None else Status.not_in_source
        faces = attach(faces, table, path, None if listed is not None else absent)
    if options.crop == "face" and (boxes := _table(nearby, f"loose_bb_{part}.csv", request)):
        faces = attach(faces, read_boxes(boxes), boxes, None)
    if listed is not None:
        faces = select(faces, listed)
    looked_for = request.path / "bb_landmark" / f"loose_landmark_{part}.csv"
    return Catalog("vggface2", root, faces, filters=filters, split=split, landmark_file=path or looked_for)


def _holds_identities(folder: Path) -> bool:
    names = [path.name for path in islice(subfolders(folder), 50)]
    return 2 * sum(bool(_IDENTITY.fullmatch(name)) for name in names) > len(names)


def _is_download(path: Path) -> bool:
    """Return whether a tar is named as VGGFace2's are, and its first photos lie in folders like n000001."""
    if not path.name.lower().startswith("vgg") or kind_of(path) not in ("tar", "web page", "pointer"):
        return False
    photos = [Path(name) for name in archives.first_names([path]) if archives.is_photo_member(name)]
    return 2 * sum(bool(_IDENTITY.fullmatch(photo.parent.name)) for photo in photos) >= len(photos)


def _part_of(path: Path) -> str | None:
    match = _PART.fullmatch(path.name)
    return None if match is None else "train" if match[1].lower() == "train" else "test"


def _parts(folder: Path, depth: int = 3) -> Iterator[tuple[str, Path]]:
    """Yield each split's photos under `folder`: unpacked ones first."""
    for path in sorted(subfolders(folder)):
        if (part := _part_of(path)) and _holds_identities(path):
            yield part, path
        elif depth and (part or _CONTAINER.fullmatch(path.name)):
            yield from _parts(path, depth - 1)
    for path in sorted(folder.glob("vgg*", case_sensitive=False)):
        if (part := _part_of(path)) and _is_download(path):
            yield part, path


def _locate(path: Path, split: str | None) -> tuple[str, Path]:
    """Return the split that is meant, and the folder or archive of its photos."""
    wanted = "test" if split == "pose" else split
    if path.is_file() or _holds_identities(path):
        named = _part_of(path.absolute())
        if named and wanted and named != wanted:
            raise OcularshardsError(
                f"{path} is VGGFace2's {named} split, but --split {split} needs its {wanted} split."
            )
        return named or wanted or "train", path
    parts = sorted(_parts(path), key=lambda found: found[1].is_file())
    for part, place in parts:
        if part == (wanted or "train"):
            return part, place
    hint = f" It has {parts[0][1]}: pass --split {parts[0][0]}." if parts else ""
    raise OcularshardsError(f"{path} has no {wanted or 'train'} split of VGGFace2, with folders like n000001.{hint}")


def _nearby(source: Path, photos: Path) -> Iterator[Path]:
    """Yield the folders where tables are kept, nearest first, up to the top of the data set."""
    for start in (photos.absolute(), photos.resolve()):
        for folder in [start, *start.parents][:4]:
            yield from (folder, folder / "bb_landmark", folder / "meta", folder / "meta" / "bb_landmark")
            inside = folder == start or _part_of(folder) or folder.name.lower() == "data"
            if not inside and not folder.parent.is_relative_to(source.absolute()):
                break


def _table(nearby: list[Path], name: str, request: Request) -> Path | None:
    for folder in nearby:
        if (folder / name).is_file():
            return folder / name
    for folder in nearby:
        if (archive := folder / "bb_landmark.tar.gz").is_file():
            return archives.extract_table(archive, name, request.scratch)
    return None


def _pose_list(nearby: list[Path], request: Request) -> Path:
    if request.options.pose_list is not None:
        return Path(request.options.pose_list)
    if path := _table(nearby, LIST, request):
        return path
    raise OcularshardsError(f"There is no {LIST} in {request.path}. Put it there, or name it with --pose-list.")


LIST = "test_posetemp_imglist.txt"
POSES = ("frontal", "three-quarter", "profile")
PER_POSE = 10
THREE_QUARTER_SPACING = 80 / 113
_NAME = r"(?i)(?P<source>n\d{6}/\d+_\d+)$"


def read_list(path: Path) -> pa.Table:
    """Return `source`, `identity`, `pose` and `position` within the pose, in the list's order."""

    def is_name(cell: str) -> bool:
        return bool(re.fullmatch(r"(?i)([^\t,;|]*[/\\])?n\d{6}[/\\]\d+_\d+(\.\w+)?", cell))

    text = TextTable(path, lambda cells: any(map(is_name, cells)), "lines like n000009/0046_01.jpg")
    column = next(number for number, cell in enumerate(text.first) if is_name(cell))
    lines = names.tidy(text.read({"file": column})["file"])
    matches = pc.extract_regex(lines, _NAME)
    if matches.null_count:
        raise OcularshardsError(f"{path}: {lines.filter(matches.is_null())[0].as_py()!r} is not the name of a photo.")
    sources = pc.utf8_lower(pc.struct_field(matches, "source"))
    identities = pc.utf8_slice_codeunits(sources, 0, 7)
    seen = set()
    for identity, group in groupby(identities.to_pylist()):
        if identity in seen:
            raise OcularshardsError(f"{path} has {identity} in two places. Use the list as published.")
        seen.add(identity)
        if (count := len(list(group))) != len(POSES) * PER_POSE:
            raise OcularshardsError(
                f"{path} has {count} lines in a row for {identity}, not 30. A line's place tells its pose, "
                "so none may be added, removed or moved."
            )
    if len(sources) > 60 and len(pc.unique(pc.less(sources[:-1], sources[1:]))) == 1:
        raise OcularshardsError(f"{path} has been sorted. A line's place tells its pose: use the list as published.")
    pose, position = np.divmod(np.arange(len(sources)) % (len(POSES) * PER_POSE), PER_POSE)
    columns = {"pose": pa.array(POSES).take(pose), "position": position.astype(np.int8)}
    return pa.table({"source": sources, "identity": identities, **columns})


def select(faces: pa.Table, listed: pa.Table) -> pa.Table:
    """Return the listed faces, in the list's order."""
    rows = names.find(listed["source"], faces["source"])
    table = faces.drop_columns(["source", "identity"]).take(rows)
    for name in listed.column_names:
        table = table.append_column(name, listed[name])
    pose = np.asarray(listed["pose"])
    status = np.select([pose == "profile", np.asarray(rows.is_null())], [Status.profile, Status.missing_photo])
    table = table.append_column("spacing", pa.array(np.where(pose == "three-quarter", THREE_QUARTER_SPACING, 1)))
    return table.append_column("status", pa.array(status, pa.uint8()))
