"""Files that appear whole or not at all, and their checksums."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ocularshards.errors import OcularshardsError

StrPath = str | os.PathLike[str]
# In the metadata of a file whose name the user chooses, near its start or end.
SIGNATURE = "written by ocularshards"


@contextmanager
def publishing(path: Path, scratch: Path | None = None, *, synced: bool = True) -> Iterator[Path]:
    """Yield a temporary path (in `scratch`, or beside `path`) that replaces `path` once it is whole.

    A file that is not `synced` outlives its process, but until `sync` not a loss of power.
    """
    partial = (scratch or path.parent) / f".{path.name}.{secrets.token_hex(4)}.partial"
    try:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if synced:
                _sync(partial)
            partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


def publish(path: Path, content: bytes, scratch: Path | None = None, *, synced: bool = True) -> None:
    with publishing(path, scratch, synced=synced) as partial:
        partial.write_bytes(content)


def sync(path: Path) -> None:
    with _writing(path):
        _sync(path)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OcularshardsError(f"Cannot write {path}: {error.strerror or error}") from error


def check_output(path: Path, *suffixes: str) -> None:
    """A command may replace its own earlier output, and nothing else."""
    if path.suffix.lower() not in suffixes:
        raise OcularshardsError(f"{path} must end in {' or '.join(suffixes)}.")
    if path.is_file() and (size := path.stat().st_size):
        with path.open("rb") as file:
            head = file.read(4096)
            file.seek(max(0, size - 4096))
            if SIGNATURE.encode() not in head + file.read():
                raise OcularshardsError(f"{path} exists, and is no output of this command. Choose another name.")


def remove_partials(folder: Path) -> None:
    """Remove what `publishing` left when its process was killed. The caller holds the folder's lock."""
    for path in folder.glob(".*.????????.partial"):
        path.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
