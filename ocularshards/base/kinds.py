"""The kinds of files that users name, rightly or by mistake, by how each begins."""

import re
from collections.abc import Iterable
from pathlib import Path

_BEGINNINGS = {
    "tar": rb".{257}ustar",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "gzip": rb"\x1f\x8b",
    "packed": rb"7z\xbc\xaf|Rar!\x1a|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd",
    "records": rb"\x0a\x23\xd7\xce",
    "pickle": rb"\x80[\x02-\x05]",
    "parquet": rb"PAR1",
    "photo": rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP",
    # Such as HEIC and AVIF, which share their container with videos.
    "rare photo": rb"....ftyp(hei|hev|mif|msf|avi[fs]|crx)|\xff\x0a|....(JXL |jP  )|\xff\x4f\xff\x51",
    "video": rb"....(ftyp|moov|mdat)|RIFF....AVI |\x1aE\xdf\xa3|FLV\x01|\0\0\x01[\xb3\xba]|0&\xb2u|G@.{186}G",
    # ONNX has its version and then one of the next fields, and safetensors a length and then JSON.
    "onnx": rb"\x08.[\x12\x1a\x22\x28\x32\x3a]",
    "safetensors": rb".{4}\0{4}\{",
    "torch": rb"PK\x03\x04.*/data\.pkl",
    "keras": rb"\x89HDF|....TFL3|PK\x03\x04.*metadata\.json",
    "pdf": rb"%PDF",
    "web page": rb"(?i)\s*<(!doctype|html|\?xml[^>]*>\s*<error)",
    "pointer": rb"version https://git-lfs",
    # A PPM begins with text too.
    "text": rb"(?!P\d)[^\0-\x08\x0e-\x1f\xff]*\Z",
    "empty": rb"\Z",
}
ARCHIVES = ("tar", "zip", "gzip", "packed")


def kind_among(kinds: Iterable[str], file: Path | bytes) -> str | None:
    """Return the first of `kinds` that a file, or its content, begins as."""
    if isinstance(file, Path):
        with file.open("rb") as opened:
            file = opened.read(512)
    return next((kind for kind in kinds if re.match(_BEGINNINGS[kind], file[:512], re.DOTALL)), None)
