"""Synthetic faces in MS1M's layout."""

import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ocularshards.cropping.geometry import TEMPLATE, TEMPLATE_SIDE
from ocularshards.sources.recordio import MAGIC
from ocularshards.synthetic.faces import Person, View, as_jpeg, draw


def aligned_photos(identities: int, photos: int, seed: int = 1) -> list[list[bytes]]:
    x1, y1, x2, y2 = TEMPLATE[:4]
    view = View(TEMPLATE_SIDE, TEMPLATE_SIDE, (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, 0, 0)
    rng = np.random.default_rng(seed)
    return [
        [as_jpeg(draw(Person.of(seed, number), view, rng), 90) for _ in range(photos)] for number in range(identities)
    ]


def record(labels: Sequence[float], payload: bytes = b"") -> bytes:
    """Return a RecordIO record, split wherever the magic number falls on a multiple of four bytes."""
    listed = labels if len(labels) > 1 else []
    body = struct.pack(f"<If16x{len(listed)}f", len(listed), 0 if listed else labels[0], *listed) + payload
    cuts = (4 * np.flatnonzero(np.frombuffer(body, "S4", len(body) // 4) == MAGIC)).tolist()
    parts = [body[start + 4 : end] for start, end in zip([-4, *cuts], [*cuts, len(body)], strict=True)]
    flags = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def write_records(root: Path, albums: Iterable[Sequence[bytes]]) -> None:
    """Write train.rec, train.idx and property as insightface packs them, with the bookkeeping after the images."""
    root.mkdir(parents=True, exist_ok=True)
    with (root / "train.rec").open("wb") as records, (root / "train.idx").open("w") as index:

        def write(key: int, content: bytes) -> None:
            index.write(f"{key}\t{records.tell()}\n")
            records.write(content)

        spans, end = [], 1
        for label, album in enumerate(albums):
            packed = {jpeg: record([label], jpeg) for jpeg in set(album)}
            for key, jpeg in enumerate(album, end):
                write(key, packed[jpeg])
            spans.append((end, end + len(album)))
            end += len(album)
        write(0, record([end, end + len(spans)]))
        for key, span in enumerate(spans, end):
            write(key, record(span))
    (root / "property").write_text(f"{len(spans)},{TEMPLATE_SIDE},{TEMPLATE_SIDE}")
