"""Files: where they may be, how they appear whole or not at all, their locks, and the folders for caches.

A cluster's home folders are shared between nodes and under quota, and ranks that share Triton's cache over NFS crash.
"""

import errno
import hashlib
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError, without_secrets

StrPath = str | os.PathLike[str]
# In the metadata of a file whose name the user chooses, near its start or end.
SIGNATURE = "written by ocularshards"
OVERWRITE = "Choose another name, or pass --overwrite."
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")


def is_url(data: StrPath) -> bool:
    return isinstance(data, str) and "://" in data


def local_path(location: StrPath) -> Path:
    """Return the path of a file or folder that the user has named, and refuse a URL."""
    if is_url(location):
        raise OcularshardsError(
            f"{without_secrets(location)} is a URL. Only a set can be read from one, and only `push` writes to one. "
            "Name a local path."
        )
    # It is not quoted, because it may hold a password.
    if re.match(r"[\w+:]{2,}:/", Path(location).as_posix()):
        raise OcularshardsError("A URL must be given as text: Path drops one of its slashes.")
    return Path(location)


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


def guard_output(out: Path, names: Iterable[str] | None = None, *, ours: bool) -> None:
    """Refuse an output that would replace anything but what the command wrote earlier.

    Args:
        out: The file or folder that the user has named.
        names: For a folder, glob patterns for the files that the command writes there.
        ours: Whether `out` bears the command's mark, such as a set's manifest.
    """
    if names is None:
        taken = [out] if out.is_dir() or (out.exists() and out.stat().st_size) else []
    elif out.is_file():
        raise OcularshardsError(f"{out} is a file. Name a folder.")
    else:
        taken = [] if ours else [path for name in names for path in sorted(out.glob(name)) if path.name not in _LITTER]
    if taken and not ours:
        other = "name" if names is None else "folder"
        raise OcularshardsError(f"{taken[0]} exists, and is no output of this command. Choose another {other}.")


def guard_file(path: Path, *suffixes: str, mark: str = SIGNATURE) -> None:
    """Refuse an output file with another suffix, or one that exists and lacks the `mark` near its start or end."""
    if path.suffix.lower() not in suffixes:
        raise OcularshardsError(f"{path} must end in {' or '.join(suffixes)}.")
    ends = b""
    if path.is_file():
        with path.open("rb") as file:
            ends = file.read(4096)
            file.seek(max(0, path.stat().st_size - 4096))
            ends += file.read()
    guard_output(path, ours=mark.encode() in ends)


def remove_partials(folder: Path) -> None:
    """Remove what `publishing` left when its process was killed. The caller holds the folder's lock."""
    for path in folder.glob(".*.????????.partial"):
        path.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# What Lustre without its flock option answers, and NFS without its lock daemon.
_NO_FLOCK = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK)
# A lease that its holder has not renewed for this long is free.
_LEASE_SECONDS = 30.0


@contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Hold the lock at `path`. Where another process holds it, raise the error `busy`, or without one wait.

    The lock's file is removed at the end, and so are the folders made for it if they hold nothing else.
    """
    new_folders = list(takewhile(lambda folder: not folder.exists(), path.absolute().parents))
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        for folder in reversed(new_folders):
            held.callback(_remove, folder)
        try:
            _acquire(path, held, wait=busy is None)
        except Timeout:
            raise OcularshardsError(busy) from None
        yield


def _acquire(path: Path, held: ExitStack, *, wait: bool) -> None:
    try:
        held.enter_context(FileLock(path, fallback_to_soft=False).acquire(blocking=wait, poll_interval=0.002))
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lease = SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS)
        try:
            held.enter_context(lease.acquire(blocking=False))
        except Timeout:
            log.info("%s is held. Waiting to see whether its holder is alive.", lease.lock_file)
            held.enter_context(lease.acquire(timeout=-1 if wait else 1.5 * _LEASE_SECONDS))
    # While the lock is still held. filelock does not count a lock on a file that has been removed.
    held.callback(_remove, path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()


_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay")
_MOUNTS = Path("/proc/self/mounts")


def home_cache() -> Path:
    """Return the folder for what every node should see."""
    return Path.home() / ".cache/ocularshards"


def node_cache() -> Path:
    """Return this user's private folder in the first of $TMPDIR, /var/tmp and /tmp that is on a local disk."""
    if not _MOUNTS.exists():
        return home_cache()
    named = (os.environ.get("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm")
    places = [Path(name) for name in named if name and os.access(name, os.W_OK)]
    # A node without a disk has its memory.
    local = [place for kinds in (_DISKS, ("tmpfs",)) for place in places if _file_system(place) in kinds]
    folder = (local[0] if local else Path(tempfile.gettempdir())) / f"ocularshards-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    # Compiled code is loaded from here, and anyone could have made a folder of this name.
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise OcularshardsError(f"{folder} is not a folder that only you can open. Remove it, or set TMPDIR.")
    return folder


def _file_system(path: Path) -> str:
    """Return the type of the last mount that `path` lies under."""
    kind, path = "", path.resolve()
    for line in _MOUNTS.read_text(errors="replace").splitlines():
        _, point, mounted, *_ = line.split()
        if path.is_relative_to(point.replace(r"\040", " ")):
            kind = mounted
    return kind
