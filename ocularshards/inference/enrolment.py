"""Enrolling people in a gallery, and removing them. Each change replaces the whole file, under a lock."""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched, chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.files import StrPath, guard_file, local_path, locked
from ocularshards.base.progress import log
from ocularshards.building.plan import for_a_set
from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError, UnusablePhoto
from ocularshards.inference.describer import Describer, open_model
from ocularshards.inference.descriptors import IDENTITY, PHOTO, SIDES, DescriptorFile, Floats, write_descriptors
from ocularshards.inference.embed import described, is_photo_file, is_set, planned
from ocularshards.inference.photos import crops_of
from ocularshards.inference.provenance import check_agreement
from ocularshards.inference.quality import Mask
from ocularshards.inference.thresholds import deciding, thresholds_of
from ocularshards.models.card import model_path
from ocularshards.options import LandmarkOptions
from ocularshards.tables.names import name_key, name_keys, one_spelling, plain_name

_KEYS = pa.schema({"source": pa.string(), "side": pa.string(), PHOTO: pa.uint64(), IDENTITY: pa.string()})
_Part = tuple[pa.Table, Floats]


@dataclass(slots=True)
class Enrolment:
    """What `enrol` has changed, and whom the gallery holds now."""

    # The number of photos of each identity.
    people: dict[str, int] = field(default_factory=dict)
    # The gallery's names for the new photos.
    added: list[str] = field(default_factory=list)
    # For each photo that was refused, the message that says why.
    refused: dict[str, str] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)

    def refuse(self, photo: str, message: str) -> None:
        self.refused[photo] = message
        log.warning("%s", message)


class _Photo(NamedTuple):
    # What messages call it, and its name among its person's photos.
    path: str
    name: str
    identity: str
    checksum: int
    descriptors: dict[str, Floats]


def enrol(
    run: StrPath,
    gallery: StrPath,
    photos: StrPath | Sequence[StrPath] = (),
    options: LandmarkOptions | None = None,
    *,
    identity: str | None = None,
    remove: str | Sequence[str] = (),
    trust_code: bool = False,
) -> Enrolment:
    """Add people to a gallery, or remove some. With neither `photos` nor `remove`, only list them.

    A photo that is unusable or shows several faces is refused, and the others are enrolled. `UnusablePhoto` is raised
    afterwards if that was a photo named by itself, or has left a person without any.

    Args:
        run: A run's folder, a model file, or an ONNX file.
        gallery: The Parquet file. It is made if it does not exist.
        photos: A folder with a folder for each person; or with `identity`, photos and folders of that person.
        options: What the images show, and where the landmarks of photos come from.
        identity: The name of the one person that all `photos` show.
        remove: The people to remove, with all of their descriptors.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """
    path, options, done = local_path(gallery), options or LandmarkOptions(), Enrolment()
    named = [local_path(each) for each in ([photos] if isinstance(photos, str | os.PathLike) else photos or ())]
    leaving = [remove] if isinstance(remove, str) else list(remove or ())
    guard_file(path, ".parquet")
    if named and leaving:
        raise OcularshardsError("Give either photos or --remove.")
    if identity is not None and not (named and plain_name(identity)):
        raise OcularshardsError("--identity takes a name, and goes with the photos of that person.")
    wanted: dict[str, str] = {}
    if named:
        model = open_model(run, options.device, trust_code=trust_code)
        _opened(path, model)
        path.parent.mkdir(parents=True, exist_ok=True)
        found = [each for one in named for each in _read(model, one, options, identity, path.parent, wanted, done)]
        _add(path, model, list(_usable(found, run, model, done)), done)
    elif leaving:
        _remove(path, leaving, done)
    if path.exists() or not named:
        counts = _keys(_enrolled(path)).group_by(IDENTITY).aggregate([("source", "count_distinct")]).sort_by(IDENTITY)
        done.people = dict(zip(counts[IDENTITY].to_pylist(), counts["source_count_distinct"].to_pylist(), strict=True))
    entered = {name_key(person) for photo, person in wanted.items() if photo not in done.refused}
    failed = [each for each in done.refused if Path(each) in named or name_key(wanted[each]) not in entered]
    if failed:
        people = sorted({wanted[each] for each in failed})
        raise UnusablePhoto(
            f"{len(failed):,} photo(s) of {', '.join(people[:10])} were refused, and {len(done.added):,} other(s) are "
            f"now in {path}. {done.refused[failed[0]]}"
        )
    return done


def _read(
    model: Describer,
    source: Path,
    options: LandmarkOptions,
    identity: str | None,
    scratch: Path,
    wanted: dict[str, str],
    done: Enrolment,
) -> Iterator[_Photo]:
    """Describe the photos of one folder or file, and note in `wanted` whose each one is."""
    if is_set(source):
        raise OcularshardsError(f"{source} is a set. Enrol the photos that it was built from.")
    with planned(model, source, options, scratch) as (plan, cropper, pool):
        plan = plan if identity else for_a_set(plan)
        # A table may have rows for other photos too.
        faces = plan.catalog.faces.filter(plan.statuses != Status.not_in_source)
        names = faces["source"].to_pylist()
        people = dict(zip(names, [identity] * len(names) if identity else faces[IDENTITY].to_pylist(), strict=True))
        if nameless := [name for name, person in people.items() if not person]:
            raise OcularshardsError(
                f"Nothing says whom {nameless[0]} of {source} shows. Give each person a folder, or pass --identity."
            )
        files = pc.coalesce(faces["file"], faces["source"]).to_pylist() if "file" in faces.column_names else names
        paths = {
            name: source if is_photo_file(source) else source / file for name, file in zip(names, files, strict=True)
        }
        wanted.update({str(paths[name]): person for name, person in people.items()})

        def refuse(name: str, reason: str) -> None:
            if name in paths:
                done.refuse(str(paths[name]), f"Cannot use {paths[name]}: {reason}")

        crops = crops_of(plan, cropper, pool, source, several_faces="refuse", refused=refuse)
        rows = (row for keys, values in described(model, crops) for row in zip(keys.to_pylist(), values, strict=True))
        for (name, checksum), own in groupby(rows, lambda row: (row[0]["source"], row[0][PHOTO])):
            descriptors = {key["side"]: values for key, values in own}
            yield _Photo(str(paths[name]), name.removeprefix(f"{people[name]}/"), people[name], checksum, descriptors)


def _usable(photos: list[_Photo], run: StrPath, model: Describer, done: Enrolment) -> Iterator[_Photo]:
    kinds = deciding(thresholds_of(model_path(run), model))
    if any(len(photo.descriptors) not in kinds for photo in photos):
        log.warning("%s has not been evaluated on such images, so poor photos are not noticed.", run)
    for photo in photos:
        try:
            if (kind := kinds.get(len(photo.descriptors))) and kind.quality:
                kind.quality.check(np.stack(list(photo.descriptors.values())), photo.path)
        except UnusablePhoto as error:
            done.refuse(photo.path, str(error))
        else:
            yield photo


def _add(path: Path, model: Describer, photos: list[_Photo], done: Enrolment) -> None:
    """Add the photos that the gallery lacks. No photo is enrolled as two people."""
    with _changing(path):
        old = _opened(path, model)
        keys = _keys(old) if old else _KEYS.empty_table()
        # Looking up only the new photos keeps a large gallery out of Python's objects.
        again = keys.filter(pc.is_in(keys[PHOTO], pa.array([each.checksum for each in photos], pa.uint64())))
        owners = dict(zip(again[PHOTO].to_pylist(), again[IDENTITY].to_pylist(), strict=True))
        people = _as_enrolled([each.identity for each in photos], keys[IDENTITY], path)
        claims = Counter(checksum for checksum, _ in set(zip(map(attrgetter("checksum"), photos), people, strict=True)))
        names = pa.array([f"{person}/{photo.name}" for photo, person in zip(photos, people, strict=True)], pa.string())
        taken = set(keys["source"].filter(pc.is_in(keys["source"], names)).to_pylist())
        rows: list[dict[str, object]] = []
        values: list[Floats] = []
        for photo, person, name in zip(photos, people, names.to_pylist(), strict=True):
            if (owner := owners.get(photo.checksum)) == person:
                continue
            if owner or claims[photo.checksum] > 1:
                done.refuse(photo.path, f"Cannot use {photo.path}: it is also a photo of {owner or 'another person'}.")
                continue
            name = f"{name} ({photo.checksum:016x})" if name in taken else name
            owners[photo.checksum] = person
            taken.add(name)
            done.added.append(name)
            rows += [
                {"source": name, "side": side, PHOTO: photo.checksum, IDENTITY: person} for side in photo.descriptors
            ]
            values += photo.descriptors.values()
        if rows:
            new = pa.Table.from_pylist(rows, _KEYS), np.stack(values)
            kept = _kept(old, np.ones(len(keys), bool)) if old else ()
            write_descriptors(path.resolve(), chain(kept, [new]), model.fingerprint, model.card.geometry)


def _as_enrolled(names: list[str], enrolled: pa.ChunkedArray, path: Path) -> list[str]:
    """Return names as the gallery spells them, and refuse one that differs from another only in its letter case."""
    known = pc.unique(enrolled)
    given = pa.chunked_array([[plain_name(name) for name in names]], pa.string())
    distinct = pc.unique(pa.chunked_array([known, *given.chunks], pa.string()))
    return list(one_spelling(given, distinct, f"{path} with these photos").to_pylist())


def _remove(path: Path, names: list[str], done: Enrolment) -> None:
    with _changing(path):
        old = _enrolled(path)
        people = _keys(old)[IDENTITY]
        known = pc.unique(people)
        places = pc.index_in(name_keys(pa.array(names, pa.string())), name_keys(known))
        if places.null_count:
            raise OcularshardsError(f"{names[places.to_pylist().index(None)]!r} is not in {path}. Nobody was removed.")
        done.removed = pc.unique(known.take(places)).to_pylist()
        stays = np.logical_not(pc.is_in(people, known.take(places)))
        write_descriptors(path.resolve(), _kept(old, stays), old.provenance.model, old.geometry)


@contextmanager
def _changing(path: Path) -> Iterator[None]:
    """Hold a gallery's lock. What a killed change has left is removed, as it may hold people who are to go."""
    path = path.resolve()
    with locked(path.with_name(f".{path.name}.lock")):
        for partial in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
            partial.unlink()
        yield


def _opened(path: Path, model: Describer) -> DescriptorFile | None:
    """Return the gallery if there is one yet, and refuse one of another model."""
    if not path.exists() or not path.stat().st_size:
        return None
    file = _enrolled(path)
    check_agreement(model.provenance, file.provenance, "Enrol everyone again, in a new gallery.")
    return file


def _enrolled(path: Path) -> DescriptorFile:
    if not path.is_file():
        raise OcularshardsError(f"There is no gallery at {path}. Give `enrol` photos to make one.")
    if (file := DescriptorFile(path)).identities is None:
        raise OcularshardsError(f"{path} was written by `embed`, and names no people. Enrol them in a new gallery.")
    return file


def _keys(file: DescriptorFile) -> pa.Table:
    return pa.table([file.sources, pa.array(SIDES).take(file.sides), file.photos, file.identities], schema=_KEYS)


def _kept(file: DescriptorFile, stays: Mask) -> Iterator[_Part]:
    keys, start = _keys(file), 0
    for runs in batched(file.runs(), 8, strict=False):
        values = np.concatenate(runs)
        part = slice(start, start := start + len(values))
        yield keys[part].filter(stays[part]), values[stays[part]]
