"""MXNet's RecordIO, read without MXNet."""

import io
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.base.progress import Progress
from ocularshards.errors import OcularshardsError
from ocularshards.hardware.cpu import Workers
from ocularshards.tables.text import TextTable, constant

MAGIC = struct.pack("<I", 0xCED7230A)
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_HEADER = struct.Struct("<If16x")


class BadRecord(Exception):
    pass


@dataclass(frozen=True, slots=True)
class ImageRecord:
    labels: tuple[float, ...]
    # Empty in the records that only list ranges of keys.
    payload: bytes


def read_record(file: io.RawIOBase | io.BufferedIOBase, offset: int) -> ImageRecord:
    """Return the record at `offset`. A writer splits one at each magic number in it, which is put back here."""
    file.seek(offset)
    parts: list[bytes] = []
    while True:
        head = file.read(8) or b""
        flag, length = divmod(int.from_bytes(head[4:], "little"), 1 << 29)
        if len(head) < 8 or head[:4] != MAGIC or flag not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
            raise BadRecord
        parts.append((file.read(length + -length % 4) or b"")[:length])
        if len(parts[-1]) < length:
            raise BadRecord
        if flag in (_WHOLE, _LAST):
            break
    body = MAGIC.join(parts)
    try:
        count, label = _HEADER.unpack_from(body)
        labels = struct.unpack_from(f"<{count}f", body, _HEADER.size) if count else (label,)
    except struct.error:
        raise BadRecord from None
    return ImageRecord(labels, body[_HEADER.size + 4 * count :])


_RECORDS_PER_TASK = 1 << 15


def list_records(path: Path, workers: Workers) -> pa.Table:
    """Return `source`, `identity`, `file` and `offset` of each image in the .rec file at `path`."""
    keys, offsets = _read_index(path.with_suffix(".idx"))
    if offsets.max() >= path.stat().st_size:
        raise OcularshardsError(f"{path} is cut off: its index goes on to byte {offsets.max():,}. Copy it again.")
    with path.open("rb", buffering=0) as file:
        labels = _labels_from_ranges(file, keys, offsets)
    if labels is None:
        labels = _labels_from_records(path, offsets, workers)
    images = labels >= 0
    if not images.any():
        raise OcularshardsError(f"There are no photos in {path}.")
    identities = pa.array(labels[images]).cast(pa.string())
    sources = pc.binary_join_element_wise(identities, pa.array(keys[images]).cast(pa.string()), "/")
    files = constant(path.name, len(sources))
    return pa.table({"source": sources, "identity": identities, "file": files, "offset": offsets[images]})


def _read_index(path: Path) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    text = TextTable(
        path, lambda cells: len(cells) == 2 and all(map(str.isdigit, cells)), "lines of a key and an offset"
    )
    rows = [
        [text.numbers(column, pa.int64(), "a line").fill_null(-1) for column in cells] for cells in text.batches([0, 1])
    ]
    keys, offsets = np.concatenate(rows, axis=1)
    order = np.argsort(keys, kind="stable")
    keys, offsets = keys[order], offsets[order]
    if min(keys[0], offsets.min()) < 0 or (keys[1:] == keys[:-1]).any():
        raise OcularshardsError(f"{path} is damaged: each line must have a key of its own and an offset.")
    return keys, offsets


def _labels_from_records(path: Path, offsets: NDArray[np.int64], workers: Workers) -> NDArray[np.int64]:
    """Read every record for its label. Past 2²⁴ keys the range records are no use: float32 rounds their keys."""
    labels, starts = np.empty(len(offsets), np.int64), range(0, len(offsets), _RECORDS_PER_TASK)
    tasks = ((path.absolute(), start, offsets[start : start + _RECORDS_PER_TASK]) for start in starts)
    with Progress(f"Reading the labels of {path.name}", len(offsets), "records") as progress:
        for start, found in workers.map(_read_labels, tasks):
            labels[start : start + len(found)] = found
            progress.advance(len(found))
    return labels


def _read_labels(task: tuple[Path, int, NDArray[np.int64]]) -> tuple[int, NDArray[np.int64]]:
    path, start, offsets = task
    with path.open("rb", buffering=0) as file:
        return start, np.array([_label(file, offset, path) for offset in offsets.tolist()], np.int64)


def _label(file: io.RawIOBase, offset: int, path: Path) -> int:
    """Return a record's identity, or -1 where it holds no image."""
    try:
        record = read_record(file, offset)
    except BadRecord:
        raise OcularshardsError(f"{path} is damaged at byte {offset:,}, or its index is another file's.") from None
    if record.payload and not (0 <= record.labels[0] < 2**31 and record.labels[0].is_integer()):
        raise OcularshardsError(f"{path}: the label {record.labels[0]} at byte {offset:,} is not an identity's number.")
    return int(record.labels[0]) if record.payload else -1


def _labels_from_ranges(
    file: io.RawIOBase, keys: NDArray[np.int64], offsets: NDArray[np.int64]
) -> NDArray[np.int64] | None:
    """Return every record's label from the range records, or None where those are absent or do not add up.

    Record 0 gives the keys of further records, each of which gives the keys of one identity's images.
    """

    def record(key: int) -> ImageRecord:
        return read_record(file, int(offsets[key]))

    if keys[-1] != len(keys) - 1:
        return None
    labels, end = np.full(len(keys), -1), 1
    try:
        if (contents := record(0)).payload:
            return None
        first, last = map(int, contents.labels)
        for key in range(first, last):
            start, stop = map(int, record(key).labels)
            if start != end or stop < start:
                return None
            if stop > start:
                label = record(start).labels[0]
                if label != record(stop - 1).labels[0] or label < 0:
                    return None
                labels[start:stop], end = label, stop
    except BadRecord, ValueError, IndexError, OverflowError:
        return None
    return labels if (end, last) == (first, len(keys)) else None
