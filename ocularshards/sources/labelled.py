"""Images in any arrangement, with --labels or --pattern to say who is in each."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.files import local_path
from ocularshards.identities import one_spelling
from ocularshards.options import LandmarkOptions
from ocularshards.progress import log
from ocularshards.sources.catalog import ATTRIBUTE
from ocularshards.sources.readers import names
from ocularshards.sources.readers.labels import match_pattern, read_labels
from ocularshards.sources.readers.photos import sole_subfolder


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
