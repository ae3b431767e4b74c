"""The format of a set: its files, its crops and its manifest, which is written last. Without that there is no set."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from ocularshards.base.files import local_path, sha256
from ocularshards.base.records import Record, decode, encode
from ocularshards.errors import OcularshardsError

FORMAT_VERSION = 2
# A pushed copy has a format of its own, so that versions which cannot expand its shards refuse it.
PUSHED_VERSION = 3
MANIFEST = "manifest.json"
INDEX = "index.parquet"
FACES = "faces.parquet"
FOLDS = "folds.parquet"
PAIRS = "pairs.parquet"
TEST_PAIRS = "test-pairs.parquet"
UNFINISHED = ".unfinished"
# Ends the name of a pushed shard.
COMPRESSED = ".zst"
# Stands before the name of a synthetic set's people.
SYNTHETIC = "drawn "
# The `protocol` in the folds and their pairs whose test identities are kept out of training.
OPEN_WORLD = "open_world"


class Geometry(Record, frozen=True):
    """How crops are cut. A model keeps that of its training set."""

    crop: Literal["eyes", "face", "aligned"]
    size: int
    eye_spacing: int


class SetOptions(Geometry, frozen=True):
    """Every option that the bytes of a set depend on, with the defaults filled in."""

    format: str
    split: str | None
    min_eye_distance: float
    max_nose_offset: float | None
    detect: Literal["never", "missing", "always"]
    detector: str | None
    left_letter: str
    shard_size: int
    seed: int

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.crop, self.size, self.eye_spacing)


class File(Record, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*$")]
    size: int
    sha256: str

    @staticmethod
    def of(path: Path) -> File:
        return File(path.name, path.stat().st_size, sha256(path))


class Shard(File, frozen=True):
    crops: int
    dali_index: File


class Counts(Record, frozen=True):
    inputs: int
    faces: int
    crops: int
    identities: int
    classes: int
    rejected: dict[str, int]


class Manifest(Record, frozen=True):
    format_version: int
    dataset: str
    synthetic: bool = msgspec.field(name="drawn")
    options: SetOptions
    input: dict[str, str]
    counts: Counts
    shards: list[Shard]
    tables: list[File]

    @property
    def files(self) -> list[File]:
        return [*self.tables, *self.shards, *(shard.dali_index for shard in self.shards)]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def table(self, name: str) -> File:
        return next(file for file in self.tables if file.name == name)

    @property
    def checksum(self) -> str:
        """Return the checksum that names the content of the set, wherever it lies."""
        return hashlib.sha256(" ".join(file.sha256 for file in self.files).encode()).hexdigest()

    @property
    def has_single_eyes(self) -> bool:
        """Tell whether each input was an image of one eye, rather than a face that gave two."""
        kept_inputs = self.counts.inputs - sum(self.counts.rejected.values())
        return self.options.crop == "eyes" and self.counts.crops == kept_inputs

    @property
    def has_pairs(self) -> bool:
        """Tell whether the source came with lists of test pairs, in folds."""
        return any(file.name == PAIRS for file in self.tables)

    @property
    def has_only_pairs(self) -> bool:
        """Tell whether the source told no more of who is who than its test pairs do."""
        return any(file.name == TEST_PAIRS for file in self.tables)

    @property
    def has_folds(self) -> bool:
        """Tell whether the source came with lists of each fold's training and validation images."""
        return any(file.name == FOLDS for file in self.tables)

    @property
    def people(self) -> str:
        """Return the name that two sets must share for their identities to be the same people."""
        return SYNTHETIC + self.dataset if self.synthetic else self.dataset

    def as_json(self) -> bytes:
        return encode(self)


class Frames(Record, frozen=True):
    """Where the zstd frames of a pushed shard begin and end: in the tar, and in the compressed file."""

    tar: list[int]
    compressed: list[int]

    def __post_init__(self) -> None:
        if len(self.tar) != len(self.compressed) or len(self.tar) < 2:
            raise ValueError("A shard's frames are incomplete")


class _StoredManifest(Manifest, frozen=True):
    """A manifest as it is stored. That of a pushed copy adds the set's own format, and the frames by shard."""

    set_format_version: int | None = None
    frames: dict[str, Frames] = msgspec.field(default_factory=dict)


def pushed_manifest(manifest: Manifest, frames: dict[str, Frames]) -> bytes:
    """Return the manifest of a pushed copy. It is not indented, because a large set has a million numbers in it."""
    added = {"format_version": PUSHED_VERSION, "set_format_version": manifest.format_version, "frames": frames}
    return msgspec.json.encode(msgspec.to_builtins(manifest) | added) + b"\n"


def parse_manifest(text: bytes, where: object) -> tuple[Manifest, dict[str, Frames]]:
    """Return the manifest of the set as it was built, and for a pushed copy the frames of each shard."""
    fields = msgspec.structs.asdict(decode(text, _StoredManifest, PUSHED_VERSION, where))
    frames, version = fields.pop("frames"), fields.pop("set_format_version") or fields["format_version"]
    return Manifest(**fields | {"format_version": version}), frames


def read_manifest(folder: Path) -> Manifest:
    return parse_manifest(manifest_text(folder), folder / MANIFEST)[0]


def manifest_text(folder: Path) -> bytes:
    """Return the manifest's bytes, and refuse a folder that is no finished set."""
    if (folder / MANIFEST).is_file():
        return (folder / MANIFEST).read_bytes()
    if (folder / UNFINISHED).is_dir():
        raise OcularshardsError(f"{folder} is an unfinished build. Run the same build command again to finish it.")
    local_path(folder)
    problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
    raise OcularshardsError(f"{folder} is not a shard set: {problem}. `ocularshards build` makes one.")


def problem_with(folder: Path, file: File, *, content: bool) -> str | None:
    """Say how a file in `folder` differs from its record: in its size, or with `content` in any byte."""
    path = folder / file.name
    if not path.is_file():
        return f"{path} is missing."
    if (size := path.stat().st_size) != file.size:
        return f"{path} has {size:,} bytes, not the {file.size:,} that were built. Was it copied in part?"
    if content and sha256(path) != file.sha256:
        return f"{path} is damaged: its checksum is not the manifest's."
    return None


def decode_crop(jpeg: bytes, size: int) -> NDArray[np.uint8]:
    """Return RGB pixels, `size` square. Face crops are stored larger, and give their middle."""
    pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(jpeg)
    top, left = ((length - size + 1) // 2 for length in pixels.shape[:2])
    return pixels[top : top + size, left : left + size]
