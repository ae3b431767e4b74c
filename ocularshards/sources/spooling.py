"""Photos from a source that can only be read in order, copied into one file that can be read in any."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tarfile import TarError
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.feather
from xxhash import xxh3_64_hexdigest
from zlib_ng import gzip_ng_threaded, zlib_ng

from ocularshards.errors import OcularshardsError
from ocularshards.files import publishing
from ocularshards.sources.catalog import constant

# A photo's name, and its bytes unless it is not wanted.
Member = tuple[str, bytes | None]


@contextmanager
def reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except (TarError, EOFError, OSError, zlib_ng.error) as error:
        raise OcularshardsError(
            f"{archive} is cut off or damaged ({getattr(error, 'strerror', None) or error.args[0]}). Download it again."
        ) from None


@contextmanager
def unpacked(archive: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The tar inside `archive`, to be read to its end, and the file itself. A thread inflates ahead of the reader.

    tarfile stops without a word at a damaged header or a cut between two members, and never reaches gzip's checksum.
    """
    with reading(archive), archive.open("rb") as raw:
        compressed = raw.peek(2).startswith(b"\x1f\x8b")
        with gzip_ng_threaded.open(raw) if compressed else raw as stream:
            yield stream, raw
            rest = stream.read(1 << 20)
            if not compressed:
                raw.seek(max(0, archive.stat().st_size - 1024))
                rest += raw.read()
        if rest.strip(b"\0"):
            raise TarError("it does not end as a tar does")


def spool(archive: Path, scratch: Path, selection: str, members: Callable[[], Iterable[Member]]) -> pa.Table:
    """`name`, `file`, `offset` and `size` of each member. A spool of the same archive and `selection` is used again."""
    status = archive.stat()
    stamp = json.dumps([str(archive.resolve()), status.st_size, status.st_mtime_ns, selection])
    data = scratch / f"{xxh3_64_hexdigest(stamp.encode())}.spool"
    index = data.with_suffix(".arrow")
    if not index.exists():
        names, sizes, entries = [], array("q"), iter(members())
        with publishing(data) as partial, partial.open("wb") as file:
            while chunk := [(name, file.write(photo or b"")) for name, photo in islice(entries, 1 << 14)]:
                names.append(pa.array([name for name, _ in chunk], pa.string()))
                sizes.extend(size for _, size in chunk)
        lengths = np.array(sizes, np.int64)
        table = {"name": pa.chunked_array(names, pa.string()), "offset": lengths.cumsum() - lengths, "size": lengths}
        with publishing(index) as partial:
            pyarrow.feather.write_feather(pa.table(table), partial)
    spooled = pyarrow.feather.read_table(index, memory_map=False)
    return spooled.append_column("file", constant(data.name, len(spooled)))
