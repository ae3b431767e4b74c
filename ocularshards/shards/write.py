"""One shard as a USTAR file, with the index that DALI's own reader takes."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ocularshards.base.files import publish
from ocularshards.shards.format import File, Shard

_BLOCK = 512
_OWNER = b"0000644\0" + b"0000000\0" * 2
_TIME = b"00000000000\0"
_REST = b"0".ljust(101, b"\0") + b"ustar\x0000".ljust(255, b"\0")
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _REST)


class Sample(NamedTuple):
    key: str
    jpeg: bytes
    label: int


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.tar"


def sample_key(row: int, side: str) -> str:
    """Return a short key without dots, which WebDataset's readers take for the start of the extension."""
    return f"{row:09d}{side[0]}"


def write_shard(path: Path, samples: Sequence[Sample], scratch: Path) -> tuple[Shard, list[int]]:
    """Publish the tar and its index, not yet synced. Return their record, and where each JPEG starts."""
    parts, offsets, lines, position = [], [], [f"v1.2 {len(samples)}"], 0
    for sample in samples:
        entries = []
        offsets.append(position + _BLOCK)
        for extension, content in (("jpg", sample.jpeg), ("cls", b"%d" % sample.label)):
            name, padding = f"{sample.key}.{extension}", -len(content) % _BLOCK
            parts += [_header(name.encode(), len(content)), content, bytes(padding)]
            entries.append(f"{extension} {position + _BLOCK} {len(content)} {name}")
            position += _BLOCK + len(content) + padding
        lines.append(" ".join(entries))
    index = publish_file(path.with_suffix(".idx"), "\n".join([*lines, ""]).encode(), scratch)
    tar = publish_file(path, b"".join([*parts, bytes(2 * _BLOCK)]), scratch)
    return Shard(tar.name, tar.size, tar.sha256, len(samples), index), offsets


def _header(name: bytes, size: int) -> bytes:
    """Pack a file's header. For a face's four, `tarfile` would take a quarter as long as cropping it does."""
    octal = b"%011o\0" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(octal))
    return b"".join((name.ljust(100, b"\0"), _OWNER, octal, _TIME, checksum, _REST))


def publish_file(path: Path, content: bytes, scratch: Path) -> File:
    publish(path, content, scratch, synced=False)
    return File(path.name, len(content), hashlib.sha256(content).hexdigest())
