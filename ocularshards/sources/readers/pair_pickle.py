"""insightface's .bin files: a pickle of encoded images and of whether each two show one person.

Nothing that the file names is imported or called. The few names that such files have get inert stand-ins.
"""

import pickle
from pathlib import Path
from typing import Any

from ocularshards.errors import OcularshardsError

MAX_BYTES = 4 << 30


class _Array:
    """Takes the place of a NumPy array, scalar or type, and keeps only its bytes."""

    content = b""

    def __init__(self, *arguments: object):
        self.__setstate__(arguments)

    def __setstate__(self, state: Any) -> None:
        self.content = next((bytes(part) for part in reversed(state) if isinstance(part, bytes | bytearray)), b"")


def _as_bytes(text: str, encoding: str) -> bytes:
    """Protocol 2 of Python 3 spells bytes so."""
    return text.encode("latin-1")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return _as_bytes
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
            "scalar",
        ):
            return _Array
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not run")


def read_pair_pickle(path: Path) -> tuple[list[bytes], list[bool]]:
    """Images 2i and 2i + 1 are pair i."""
    if path.stat().st_size > MAX_BYTES:
        raise OcularshardsError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for a file of pairs.")
    try:
        with path.open("rb") as file:
            images, marks = _Unpickler(file, encoding="bytes").load()
        images = [image.content if isinstance(image, _Array) else image for image in images]
        if isinstance(marks, _Array):
            width = len(marks.content) // (len(images) // 2)
            marks = [any(marks.content[at : at + width]) for at in range(0, len(marks.content), width)]
        marks = [any(mark.content) if isinstance(mark, _Array) else mark for mark in marks]
        is_whole = all(isinstance(image, bytes) for image in images) and all(mark in (0, 1) for mark in marks)
    except Exception as error:  # A broken pickle raises any kind.
        raise OcularshardsError(f"{path} is cut off, or is no .bin file of pairs: {error}.") from None
    if not is_whole or not marks or len(images) != 2 * len(marks):
        raise OcularshardsError(f"{path} is no .bin file of pairs, which has two images for each true or false.")
    return images, [bool(mark) for mark in marks]
