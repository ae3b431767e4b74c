"""MXNet's RecordIO, read without MXNet."""

import io
import struct
from dataclasses import dataclass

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
    """The record at `offset`. A writer splits one wherever it holds the magic number, which is put back here."""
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
