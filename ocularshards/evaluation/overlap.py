"""The people that two sets share: by name, by identical photos, and by a model's sense of likeness."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ocularshards.evaluation.likeness import alike_identities
from ocularshards.files import StrPath, guard_file, local_path, publish
from ocularshards.identities import name_key
from ocularshards.options import OverlapOptions
from ocularshards.progress import log
from ocularshards.shards.pixels import decode_crop
from ocularshards.shards.preview import write_sheet
from ocularshards.shards.shardset import ShardSet
from ocularshards.sources.readers.identity_lists import HEADER, as_csv

# The sheet has this many rows at most, each with so many crops of either identity.
_SHEET_ROWS, _SHEET_CROPS = 200, 4


@dataclass(frozen=True, slots=True)
class SharedPerson:
    identity: str
    other_identity: str
    # Any of "name", "photos" and "likeness".
    reasons: tuple[str, ...] = ()
    shared_photos: int = 0
    similarity: float | None = None


def overlap(data: StrPath, other: StrPath, out: StrPath, options: OverlapOptions | None = None) -> list[SharedPerson]:
    """List the people that two sets share, the surest first. A sheet of their crops goes beside the list, as a PNG.

    Args:
        data: A set's folder or URL.
        other: Another.
        out: The CSV file to write, which `train --exclude` takes.
        options: Those of `ocularshards overlap`.
    """
    options, out = options or OverlapOptions(), local_path(out)
    sets = ShardSet(data), ShardSet(other)
    guard_file(out, ".csv", mark=",".join(HEADER))
    guard_file(out.with_suffix(".png"), ".png")
    found: dict[tuple[int, int], SharedPerson] = {}

    def add(labels: tuple[int, int], reason: str, **facts: Any) -> None:
        person = found.get(labels) or SharedPerson(sets[0].identities[labels[0]], sets[1].identities[labels[1]])
        found[labels] = replace(person, reasons=(*person.reasons, reason), **facts)

    if sets[0].manifest.people == sets[1].manifest.people:
        theirs = defaultdict(list)
        for label, name in sets[1].identities.items():
            theirs[name_key(name)].append(label)
        for label, name in sets[0].identities.items():
            for other_label in theirs[name_key(name)]:
                add((label, other_label), "name")
    for row in _shared_photos(*sets).to_pylist():
        add((row["label"], row["other_label"]), "photos", shared_photos=row["photo_count"])
    if options.model is not None:
        for labels, similarity in alike_identities(sets, options.model, options).items():
            add(labels, "likeness", similarity=round(similarity, 4))
    order = sorted(found, key=lambda key: (-found[key].shared_photos, -(found[key].similarity or 0), key))
    _write(out, sets, {labels: found[labels] for labels in order})
    return [found[labels] for labels in order]


def _shared_photos(first: ShardSet, second: ShardSet) -> pa.Table:
    """Return a table of `label`, `other_label` and `photo_count`."""
    checksums = first.photo_checksums(), second.photo_checksums()
    common, tables = np.intersect1d(*checksums), []
    for shards, own, name in zip((first, second), checksums, ("label", "other_label"), strict=True):
        is_shared = np.isin(own, common)
        table = pa.table({"photo": own[is_shared], name: shards.labels[is_shared]})
        tables.append(table.group_by(["photo", name]).aggregate([]))
    return tables[0].join(tables[1], "photo").group_by(["label", "other_label"]).aggregate([("photo", "count")])


def _write(out: Path, sets: tuple[ShardSet, ShardSet], found: dict[tuple[int, int], SharedPerson]) -> None:
    first, second = (each.manifest.people for each in sets)
    rows = [
        (
            first,
            each.identity,
            second,
            each.other_identity,
            " and ".join(each.reasons),
            each.shared_photos,
            each.similarity,
        )
        for each in found.values()
    ]
    publish(out, as_csv(rows))
    # Those that are there by likeness alone need a look the most.
    lines = sorted(enumerate(found, 2), key=lambda line: found[line[1]].reasons != ("likeness",))
    if len(lines) > _SHEET_ROWS:
        log.info("The sheet shows %d of the %d.", _SHEET_ROWS, len(lines))
    cells = [
        [f"line {number}", *_some_crops(sets[0], labels[0]), "and", *_some_crops(sets[1], labels[1])]
        for number, labels in sorted(lines[:_SHEET_ROWS])
    ]
    write_sheet(out.with_suffix(".png"), cells or [["nobody"]])


def _some_crops(shards: ShardSet, label: int) -> list[NDArray[np.uint8] | str]:
    rows = np.flatnonzero(shards.labels == label)
    rows = np.unique(rows[np.linspace(0, len(rows) - 1, _SHEET_CROPS).astype(int)])
    crops = [decode_crop(jpeg, shards.manifest.options.size) for jpeg in shards.jpegs(rows)]
    return [*crops, *[""] * (_SHEET_CROPS - len(crops))]
