"""Descriptors of a set, or of photos."""

import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards import sources
from ocularshards.base.files import OVERWRITE, StrPath, guard_file, is_url, local_path
from ocularshards.base.progress import Progress, log
from ocularshards.building.checks import checked_plan, cropper_for
from ocularshards.building.cropper import Cropper
from ocularshards.building.plan import Plan
from ocularshards.building.workers import InProcess, workers
from ocularshards.errors import OcularshardsError
from ocularshards.hardware.cpu import Workers
from ocularshards.inference.describer import Describer, open_model
from ocularshards.inference.descriptors import PHOTO, DescriptorFile, DescriptorSpool, Floats, write_descriptors
from ocularshards.inference.photos import Crop, as_trained, crops_of
from ocularshards.inference.provenance import check_agreement, check_geometry, mirroring
from ocularshards.options import LandmarkOptions
from ocularshards.shards.format import MANIFEST, UNFINISHED
from ocularshards.shards.shardset import ShardSet
from ocularshards.sources import unlabelled
from ocularshards.sources.archives import archive_of
from ocularshards.sources.catalog import Request
from ocularshards.sources.photos import walk
from ocularshards.tables.names import is_photo

# The rows that are written at a time.
_PART = 4096
# Up to this many photos take less time than starting the workers.
_FEW_PHOTOS = 200


def embed(
    run: StrPath,
    data: StrPath,
    out: StrPath,
    options: LandmarkOptions | None = None,
    *,
    as_faces: bool = False,
    overwrite: bool = False,
    cache: StrPath | None = None,
    cache_limit: float | None = None,
    trust_code: bool = False,
) -> int:
    """Write a descriptor for each crop, with its photo's name and checksum and its side. Return how many.

    Args:
        run: A run's folder, a model file, or an ONNX file.
        data: A set's folder or URL, a folder of photos, or one photo.
        out: The Parquet file to write.
        options: What the images show, and where the landmarks of photos come from.
        as_faces: Write what the model's teacher would give for each whole face, to be matched with its descriptors.
        overwrite: Replace a file even where it has descriptors that the new one will lack.
        cache: For a URL, the folder for what is fetched.
        cache_limit: The most GB in that folder.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """
    options, out = options or LandmarkOptions(), local_path(out)
    guard_file(out, ".parquet")
    model = open_model(run, options.device, trust_code=trust_code, as_faces=as_faces)
    output = _Output(out, model, overwrite)
    out.parent.mkdir(parents=True, exist_ok=True)
    if is_set(data):
        shards = ShardSet(data, cache, cache_limit)
        check_geometry(model.card, shards, run)
        if note := mirroring(str(run), model.card, shards):
            log.warning("%s `search` mirrors its photo in the same way.", note)
        parts = _of_set(model, shards, out.parent, mirrored=note is not None)
        return output.write(shards.index("source")["source"], parts, mirrored=note is not None)
    with planned(model, Path(data), options, out.parent) as (plan, cropper, pool):
        return output.write(plan.catalog.faces["source"], described(model, crops_of(plan, cropper, pool, Path(data))))


def is_set(data: StrPath) -> bool:
    return is_url(data) or any((local_path(data) / name).exists() for name in (MANIFEST, UNFINISHED))


def is_photo_file(path: Path) -> bool:
    return path.is_file() and is_photo(path.name)


@contextmanager
def planned(
    model: Describer, data: Path, options: LandmarkOptions, scratch: Path
) -> Iterator[tuple[Plan, Cropper, Workers]]:
    """Yield what `crops_of` needs to cut some photos for a model. Those of an archive may be unpacked in `scratch`."""
    layout = None if is_photo_file(data) or archive_of(data) else sources.recognise(data, options)
    in_place = is_photo_file(data) or (layout is not None and sources.FORMATS[layout].is_plain_folder(data))
    few = in_place and (is_photo_file(data) or len(list(islice(walk(data), _FEW_PHOTOS))) < _FEW_PHOTOS)
    with ExitStack() as stack:
        pool = InProcess() if few else stack.enter_context(workers(None, None))
        if not in_place:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".photos-", dir=scratch)))
        yield *_planned(Request(data, as_trained(model.card.geometry, options), scratch, pool)), pool


class _Output:
    """The file to write. It replaces an earlier one only if it has all of those rows again, from the same model."""

    def __init__(self, path: Path, model: Describer, overwrite: bool):
        self._path, self._model = path, model
        self._earlier = DescriptorFile(path) if not overwrite and path.exists() and path.stat().st_size else None
        if self._earlier and self._earlier.identities is not None:
            raise OcularshardsError(f"{path} is a gallery of people, which `enrol` adds to. {OVERWRITE}")
        if self._earlier:
            check_agreement(model.provenance, self._earlier.provenance, OVERWRITE)

    def write(self, sources: pa.ChunkedArray, parts: Iterator[tuple[pa.Table, Floats]], mirrored: bool = False) -> int:
        """Write the parts, which are of photos among `sources`. Most losses are refused before any work."""
        if self._earlier:
            self._refuse(np.logical_not(pc.is_in(self._earlier.sources, sources)))
        model, geometry = self._model.fingerprint, self._model.card.geometry
        return write_descriptors(self._path, parts, model, geometry, mirrored=mirrored, check=self._check_rows)

    def _check_rows(self, written: Path) -> None:
        if not (old := self._earlier):
            return
        new = DescriptorFile(written)
        old_keys, new_keys = (
            pc.binary_join_element_wise(each.sources, pa.array(each.sides).cast(pa.string()), "/")
            for each in (old, new)
        )
        places = np.asarray(pc.index_in(old_keys, new_keys).fill_null(-1))
        self._refuse((places < 0) | ((old.photos != 0) & (old.photos != new.photos[places])))

    def _refuse(self, lost: NDArray[np.bool_]) -> None:
        if self._earlier and lost.any():
            photos = pc.unique(self._earlier.sources.filter(lost))
            raise OcularshardsError(
                f"{self._path} has descriptors of {len(photos):,} other photo(s), such as {photos[0].as_py()}, "
                f"which would be lost. {OVERWRITE}"
            )


def _planned(request: Request) -> tuple[Plan, Cropper]:
    with sources.opened(request) as request:
        path, options = request.path, request.options
        layout = "folders" if is_photo_file(path) else sources.recognise(path, options)
        needs_no_template = options.crop == "eyes" and options.detect != "never"
        if layout in ("folders", "eyes") or (sources.FORMATS[layout].is_plain_folder(path) and needs_no_template):
            # `embed` needs no identities, so folders may be arranged in any way.
            catalog = unlabelled.read(path, options)
        else:
            catalog = sources.read(request)
        return checked_plan(catalog, cropper_for(catalog, options, request.workers), options, request.workers)


def _of_set(model: Describer, shards: ShardSet, folder: Path, *, mirrored: bool) -> Iterator[tuple[pa.Table, Floats]]:
    """Yield a set's parts in the order of its index. They are computed in the stored order, and wait in `folder`."""
    keys = shards.index("source", "side").append_column(PHOTO, [shards.photo_checksums()])
    with DescriptorSpool(folder) as spool, Progress("Describing", len(shards), "crops") as progress:
        for places, batch in model.scan(shards, np.arange(len(shards)), mirrored=mirrored):
            spool.write(places, batch)
            progress.advance(len(batch))
        for start in range(0, len(shards), _PART):
            yield keys.slice(start, _PART), spool.read(start, min(start + _PART, len(shards)))


def described(model: Describer, crops: Iterator[Crop]) -> Iterator[tuple[pa.Table, Floats]]:
    """Yield the keys and the descriptors of crops, in parts as `write_descriptors` takes them."""
    keys: deque[tuple[str, str, int]] = deque()

    def jpegs() -> Iterator[bytes]:
        for crop in crops:
            keys.append((crop.source, crop.side, crop.photo_checksum))
            yield crop.jpeg

    batches = model.describe(jpegs())
    while part := list(islice(batches, _PART // model.batch)):
        values = np.concatenate(part)
        names, sides, checksums = zip(*(keys.popleft() for _ in values), strict=True)
        yield pa.table({"source": names, "side": sides, PHOTO: pa.array(checksums, pa.uint64())}), values
