"""Descriptors of a set, or of photos."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from ocularshards import sources
from ocularshards.building.in_memory import Crop, as_trained, crops_of
from ocularshards.building.prepare import checked_plan, cropper_for
from ocularshards.building.workers import InProcess, workers
from ocularshards.devices import choose_device
from ocularshards.files import StrPath, guard_file, is_url
from ocularshards.inference.compatibility import check_geometry, mirroring
from ocularshards.inference.descriptors import Floats, describe, describe_rows, write_descriptors
from ocularshards.models.model import Model
from ocularshards.models.storage import load_model
from ocularshards.options import LandmarkOptions
from ocularshards.progress import Progress, log
from ocularshards.shards.manifest import MANIFEST, UNFINISHED
from ocularshards.shards.shardset import ShardSet
from ocularshards.sources import unlabelled
from ocularshards.sources.catalog import Request
from ocularshards.sources.readers.photos import is_photo, walk

_PART = 8192
# Up to this many photos take less time than starting the workers.
_FEW_PHOTOS = 200


def embed(
    run: StrPath,
    data: StrPath,
    out: StrPath,
    options: LandmarkOptions | None = None,
    *,
    cache: StrPath | None = None,
    cache_limit: float | None = None,
    trust_code: bool = False,
) -> int:
    """Write `source`, `side` and `descriptor` for each crop. Returns how many.

    Args:
        run: A run's folder, or a model file.
        data: A set's folder or URL, a folder of photos, or one photo.
        out: The Parquet file to write.
        options: Where the landmarks of photos come from.
        cache: For a URL, the folder for what is fetched.
        cache_limit: The most GB in that folder.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """
    options, out = options or LandmarkOptions(), Path(out)
    guard_file(out, ".parquet")
    model = load_model(run, choose_device(options.device), trust_code=trust_code)
    out.parent.mkdir(parents=True, exist_ok=True)
    if is_url(data) or Path(data, MANIFEST).exists() or Path(data, UNFINISHED).exists():
        shards = ShardSet(data, cache, cache_limit)
        check_geometry(model.card, shards, run)
        if note := mirroring(str(run), model.card, shards):
            log.warning("%s", note)
        return write_descriptors(out, _of_set(model, shards, out.parent, mirrored=note is not None))
    data = Path(data)

    layout = "folders" if data.is_file() and is_photo(data.name) else sources.recognise(data, None)
    unpacked = sources.FORMATS[layout].is_plain_folder(data)
    few = unpacked and (data.is_file() or len(list(islice(walk(data), _FEW_PHOTOS))) < _FEW_PHOTOS)
    cropping = as_trained(model.card.geometry, options)
    with (
        nullcontext(InProcess()) if few else workers(None, None) as pool,
        # For the photos of an archive, which can be read only in order.
        nullcontext(out.parent)
        if unpacked
        else tempfile.TemporaryDirectory(prefix=".photos-", dir=out.parent) as spool,
    ):
        if layout == "folders" or (unpacked and model.card.geometry.crop == "eyes" and options.detect != "never"):
            # Identities do not matter here, so folders may be arranged in any way.
            catalog = unlabelled.read(data, cropping)
        else:
            catalog = sources.read(layout, Request(data, cropping, Path(spool), pool))
        plan, cropper = checked_plan(catalog, cropper_for(catalog, cropping, pool), cropping, pool)
        return write_descriptors(out, _of_crops(model, crops_of(plan, cropper, pool, data)))


def _of_set(model: Model, shards: ShardSet, folder: Path, *, mirrored: bool) -> Iterator[tuple[pa.Table, Floats]]:
    """In the order of the index. They are computed in the stored order, and wait in a nameless file in `folder`."""
    keys, device = shards.index("source", "side"), next(model.parameters()).device
    with tempfile.TemporaryFile(dir=folder) as file, Progress("Describing", len(shards), "crops") as progress:

        def allocate(shape: tuple[int, int]) -> Floats:
            # Taking the room now turns a full disk into an error. Through the memory map it would be a crash.
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, 4 * shape[0] * shape[1])
            return np.memmap(file, np.float32, "r+", shape=shape)

        rows = np.arange(len(shards))
        descriptors = describe_rows(model, shards, rows, device, progress.advance, mirrored=mirrored, allocate=allocate)
        for start in range(0, len(shards), _PART):
            yield keys.slice(start, _PART), np.asarray(descriptors[start : start + _PART])


def _of_crops(model: Model, crops: Iterator[Crop]) -> Iterator[tuple[pa.Table, Floats]]:
    device = next(model.parameters()).device
    model = model.folded() if device.type == "cpu" else model
    while part := list(islice(crops, 2048)):
        names, sides, jpegs = zip(*part, strict=True)
        yield pa.table({"source": names, "side": sides}), np.concatenate(list(describe(model, jpegs, device)))
