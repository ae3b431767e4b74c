"""Where caches go by default: on this node's own storage, and private to the user.

A cluster's home folders are shared between nodes and under quota, and ranks that share Triton's cache over NFS crash.
"""

import os
import stat
import tempfile
from pathlib import Path

from ocularshards.errors import OcularshardsError

_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay")
_MOUNTS = Path("/proc/self/mounts")


def home_cache() -> Path:
    """For what every node should see."""
    return Path.home() / ".cache/ocularshards"


def node_cache() -> Path:
    """A folder that only this user can open, in the first of $TMPDIR, /var/tmp and /tmp that is on a local disk."""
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
    """The type of the last mount that `path` lies under."""
    kind, path = "", path.resolve()
    for line in _MOUNTS.read_text(errors="replace").splitlines():
        _, point, mounted, *_ = line.split()
        if path.is_relative_to(point.replace(r"\040", " ")):
            kind = mounted
    return kind
