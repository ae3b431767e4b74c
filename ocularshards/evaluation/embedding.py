"""Descriptors of a set, or of photos."""

import dataclasses
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from ocularshards import sources
from ocularshards.building.run import build_from
from ocularshards.cropping.status import MEANINGS, Status
from ocularshards.devices import choose_device
from ocularshards.evaluation.cautions import check_geometry
from ocularshards.evaluation.descriptors import Floats, describe_rows, write_descriptors
from ocularshards.files import StrPath, check_output
from ocularshards.models.model import Model
from ocularshards.models.storage import load_model
from ocularshards.options import BuildOptions, LandmarkOptions
from ocularshards.progress import Progress, log
from ocularshards.shards.manifest import FACES, MANIFEST, UNFINISHED, Geometry
from ocularshards.shards.shardset import ShardSet
from ocularshards.sources import loose
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.photos import is_photo

_PART = 8192


def as_trained(geometry: Geometry, options: LandmarkOptions) -> BuildOptions:
    """Options that crop as the model's training set was cropped, and filter out no face."""
    given = dataclasses.asdict(options) | msgspec.structs.asdict(geometry)
    return BuildOptions(**given, min_eye_distance=0, max_nose_offset=math.inf, max_loss=1)


def embed(run: StrPath, data: StrPath, out: StrPath, options: LandmarkOptions | None = None) -> int:
    """Write `source`, `side` and `descriptor` for each crop of a set, a folder of photos or one photo.

    Returns how many.
    """
    options, data, out = options or LandmarkOptions(), Path(data), Path(out)
    check_output(out, ".parquet")
    model = load_model(run, choose_device(options.device))
    if (data / MANIFEST).exists() or (data / UNFINISHED).exists():
        shards = ShardSet(data)
        check_geometry(model.card, shards, run)
        return write_descriptors(out, _parts(model, shards))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".crops-", dir=out.parent) as scratch:
        build_from(_read, data, Path(scratch), as_trained(model.card.geometry, options))
        shards = ShardSet(scratch)
        for reason, count in shards.manifest.counts.rejected.items():
            first = shards.table(FACES, columns=["source"], filters=[("status", "=", reason)])["source"][0]
            log.warning("No descriptors for %d photo(s), such as %s: %s.", count, first, MEANINGS[Status[reason]])
        return write_descriptors(out, _parts(model, shards))


def _read(request: Request) -> Catalog:
    path = request.path
    layout = "folders" if path.is_file() and is_photo(path.name) else sources.recognise(path, None)
    return loose.read(path, request.options) if layout == "folders" else sources.FORMATS[layout][1](request)


def _parts(model: Model, shards: ShardSet) -> Iterator[tuple[pa.Table, Floats]]:
    keys, device = shards.index("source", "side"), next(model.parameters()).device
    with Progress("Describing", len(shards), "crops") as progress:
        for start in range(0, len(shards), _PART):
            rows = np.arange(start, min(start + _PART, len(shards)))
            yield keys.slice(start, _PART), describe_rows(model, shards, rows, device, progress.advance)
