"""The people that two sets share: by name, by identical photos, and by a model's sense of likeness.

An identity is the mean of some of its descriptors. Two are listed where each is the other's nearest, and they are
nearer than all but 1% of either set's identities are to their nearest neighbour in that set, who is someone else.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ocularshards.base.files import StrPath, guard_file, local_path, publish
from ocularshards.base.progress import Progress, log
from ocularshards.inference.describer import Describer, open_model
from ocularshards.inference.descriptors import Floats, unit_length
from ocularshards.inference.provenance import check_geometry, mirroring
from ocularshards.options import OverlapOptions
from ocularshards.shards.format import decode_crop
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.sheets import write_sheet
from ocularshards.tables.labels import HEADER, as_csv
from ocularshards.tables.names import name_key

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


_CROPS_EACH = 32
_PERCENTILE = 99
# A set's own neighbours are measured for this many of its identities.
_SAMPLE = 4096
_CHUNK = 1 << 24


def alike_identities(
    sets: tuple[ShardSet, ShardSet], run: StrPath, options: OverlapOptions
) -> dict[tuple[int, int], float]:
    """Return the cosine of each two identities that look alike, by their labels."""
    model = open_model(run, options.device, trust_code=options.trust_code)
    for each in sets:
        check_geometry(model.card, each, run)
    means = [_identity_means(model, each) for each in sets]
    # What all identities have in common says nothing of any.
    centre = np.concatenate(means).mean(axis=0)
    first, second = (unit_length(each - centre) for each in means)
    threshold = max(_neighbourly_cosine(each) for each in (first, second))
    log.info("Listing identities from a cosine of %.3f.", threshold)
    nearest, cosines = _nearest(first, second)
    close = np.flatnonzero(cosines > threshold)
    mutual = close[_nearest(second[nearest[close]], first)[0] == close]
    own, other = (list(each.identities) for each in sets)
    return {(own[at], other[nearest[at]]): float(cosines[at]) for at in mutual.tolist()}


def _identity_means(model: Describer, shards: ShardSet) -> Floats:
    """Return each identity's mean descriptor, in the order of `shards.identities`."""
    shuffled = np.random.default_rng(0).permutation(len(shards))
    shuffled = shuffled[np.argsort(shards.labels[shuffled], kind="stable")]
    _, firsts, numbers = np.unique(shards.labels[shuffled], return_index=True, return_inverse=True)
    taken = np.arange(len(shuffled)) - firsts[numbers] < _CROPS_EACH
    rows, numbers, sums = shuffled[taken], numbers[taken], None
    mirrored = mirroring("", model.card, shards) is not None
    with Progress(f"Describing {shards.name}", len(rows), "crops") as progress:
        for places, batch in model.scan(shards, rows, mirrored=mirrored):
            if sums is None:
                sums = np.zeros((len(firsts), batch.shape[1]), np.float32)
            np.add.at(sums, numbers[places], unit_length(batch))
            progress.advance(len(batch))
    assert sums is not None
    return unit_length(sums)


def _neighbourly_cosine(means: Floats) -> float:
    if len(means) < 2:
        return -1.0
    sample = np.sort(np.random.default_rng(0).permutation(len(means))[:_SAMPLE])
    return float(np.percentile(_nearest(means[sample], means, but=sample)[1], _PERCENTILE))


def _nearest(
    queries: Floats, others: Floats, but: NDArray[np.integer] | None = None
) -> tuple[NDArray[np.intp], Floats]:
    """Return for each query the place of the nearest of `others`, but not the one in `but`, and their cosine."""
    places, cosines = np.empty(len(queries), np.intp), np.empty(len(queries), np.float32)
    step = max(1, _CHUNK // len(others))
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        products = queries[part] @ others.T
        if but is not None:
            products[np.arange(len(products)), but[part]] = -np.inf
        places[part], cosines[part] = products.argmax(axis=1), products.max(axis=1)
    return places, cosines
