"""Photos from a source that can only be read in order, copied into one file that can be read in any."""

import json
from array import array
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
from xxhash import xxh3_64_hexdigest

from ocularshards.files import publishing
from ocularshards.sources.readers.columns import constant

# A photo's name, and its bytes unless it is not wanted.
Member = tuple[str, bytes | None]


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
