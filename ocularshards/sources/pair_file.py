"""insightface's .bin files of test pairs, such as lfw.bin, which are pickles of images and marks.

Nothing that a file names is imported or called. The few names that such files have get inert stand-ins.
"""

import pickle
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ocularshards.errors import OcularshardsError
from ocularshards.shards.format import TEST_PAIRS
from ocularshards.sources.aligned import sample_sizes, with_template
from ocularshards.sources.archives import spool
from ocularshards.sources.catalog import Catalog, Filters, Request
from ocularshards.tables.names import linked

_FOLDS = 10
MAX_BYTES = 4 << 30
_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")


def read(request: Request) -> Catalog:
    """Read a .bin file. An image that is in several pairs is stored once, and named by its first place there."""
    images, genuine = read_pair_pickle(request.path)
    firsts: dict[bytes, int] = {}
    pairs = np.array([firsts.setdefault(image, at) for at, image in enumerate(images)]).reshape(-1, 2)
    members = [(_image_name(at), image) for image, at in firsts.items()]
    faces = spool(request.path, request.scratch, "", lambda: members).rename_columns({"name": "source"})
    # Two groups that no genuine pair links may well be one person too.
    people = linked(pairs[genuine].tolist(), len(images))
    faces = faces.append_column("identity", pa.array([str(people[at]) for at in firsts.values()]))
    folds = [np.full(len(part), fold, np.int8) for fold, part in enumerate(np.array_split(pairs, _FOLDS), 1)]
    first, second = (pa.array(map(_image_name, column), pa.string()) for column in pairs.T.tolist())
    table = pa.table({"first": first, "second": second, "genuine": genuine, "fold": np.concatenate(folds)})
    catalog = Catalog("", request.scratch, faces)
    return replace(
        with_template(catalog, request, sample_sizes(catalog)), filters=Filters(), tables={TEST_PAIRS: table}
    )


def _image_name(place: int) -> str:
    return f"{place:06d}"


class _StandIn:
    """A stand-in for a NumPy array, scalar or type, which keeps only what that is made from."""

    parts: tuple[Any, ...] = ()

    def __init__(self, *arguments: object):
        self.parts = arguments

    def __setstate__(self, state: Any) -> None:
        self.parts += tuple(state)

    @property
    def content(self) -> bytes:
        return next(bytes(part) for part in reversed(self.parts) if isinstance(part, bytes | bytearray))

    def numbers(self) -> list[float]:
        """Return the values of an array or a scalar. Its type was pickled as a code like i8, and a byte order."""
        kind = next(part for part in self.parts if isinstance(part, _StandIn))
        code, order = (part.decode() if isinstance(part, bytes) else part for part in (kind.parts[0], kind.parts[4]))
        if not re.fullmatch(r"[<>|=][biuf][1248]", order + code):
            raise ValueError("its marks are no numbers")
        return list(np.frombuffer(self.content, order + code).tolist())


def _as_bytes(text: str, encoding: str) -> bytes:
    """Return the bytes that protocol 2 of Python 3 spells as text."""
    return text.encode("latin-1")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return _as_bytes
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return _StandIn
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not run")


def read_pair_pickle(path: Path) -> tuple[list[bytes], list[bool]]:
    """Return the images, and which pairs are genuine. Images 2i and 2i + 1 are pair i."""
    if path.stat().st_size > MAX_BYTES:
        raise OcularshardsError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for a file of pairs.")
    try:
        with path.open("rb") as file:
            images, marks = _Unpickler(file, encoding="bytes").load()
        images = [image.content if isinstance(image, _StandIn) else image for image in images]
        parts = [marks] if isinstance(marks, _StandIn) else marks
        marks = [mark for part in parts for mark in (part.numbers() if isinstance(part, _StandIn) else [part])]
    except Exception as error:  # A broken pickle raises any kind.
        raise OcularshardsError(f"{path} is cut off, or is no .bin file of pairs: {error}.") from None
    if not marks or len(images) != 2 * len(marks) or not all(isinstance(image, bytes) for image in images):
        raise OcularshardsError(f"{path} is no .bin file of pairs, which has two images for each true or false.")
    for number, mark in enumerate(marks):
        if mark not in (0, 1):
            raise OcularshardsError(f"{path}: pair {number} is marked {mark!r:.20}, not 1 for one person or 0 for two.")
    return images, [bool(mark) for mark in marks]
