"""Locks that end with their process, however that ends, also on file systems without `flock`."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from ocularshards.errors import OcularshardsError
from ocularshards.progress import log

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
