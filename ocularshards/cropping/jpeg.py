"""The fast way through a JPEG: read its header, and decode no more rows and no more detail than a crop needs."""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from ocularshards.cropping.status import Rejected, Status

Pixels = NDArray[np.uint8]
QUALITY = 95
_BASELINE, _PROGRESSIVE, _SCAN, _RESTARTS, _APP1 = 0xC0, 0xC2, 0xDA, 0xDD, 0xE1
_LOST_BLOCK = bytes(512)


class Header(NamedTuple):
    width: int
    height: int
    exif: bytes
    scan: int
    # Where the height is written, if the file is one run of rows from top to bottom.
    height_offset: int | None


def read_header(data: bytes) -> Header | None:
    """The header of an 8-bit grey or colour JPEG. Anything else gives None, and is Pillow's to read."""
    if not data.startswith(b"\xff\xd8"):
        return None
    position, last, exif, frame, restarts = 2, len(data) - 10, b"", 0, False
    while position <= last and data[position] == 0xFF:
        marker, length = data[position + 1], 256 * data[position + 2] + data[position + 3]
        if _BASELINE <= marker <= _PROGRESSIVE:
            frame = position
        elif marker == _APP1 and not exif and data.startswith(b"Exif\0\0", position + 4):
            exif = data[position + 4 : position + 2 + length]
        elif marker == _RESTARTS:
            restarts = True
        elif marker == _SCAN and frame:
            kind, _, bits, height, width, channels = struct.unpack_from(">BHBHHB", data, frame + 1)
            if bits != 8 or channels not in (1, 3) or not width or not height:
                return None
            one_run = kind != _PROGRESSIVE and data[position + 4] == channels and not restarts
            return Header(width, height, exif, position, frame + 5 if one_run else None)
        position += 2 + length
    return None


def decode(data: bytes, header: Header, shrink: int, rows: int) -> Pixels | None:
    """RGBX pixels at 1/`shrink` size, for at least the top `rows` rows. None leaves a harmless oddity to Pillow."""
    if data.rfind(b"\xff\xd9", header.scan) < 0:
        raise Rejected(Status.corrupt)
    # Only a decode to the very end tells a block lost by a disk from a flat part of the picture.
    suspect = data.find(_LOST_BLOCK, header.scan) >= 0
    source, height = bytearray(data), header.height
    if header.height_offset is not None and not suspect:
        height = min(height, max(shrink, -(-rows // shrink) * shrink))
        source[header.height_offset : header.height_offset + 2] = height.to_bytes(2)
    pixels = np.empty((-(-height // shrink), -(-header.width // shrink), 4), np.uint8)
    try:
        # Smoothing the colour planes would be lost on crops, which store colour at half size again.
        decoded: Pixels = simplejpeg.decode_jpeg(
            source, "RGBX", fastupsample=True, min_height=pixels.shape[0], min_width=pixels.shape[1], buffer=pixels
        )
    except ValueError as error:
        complaint = str(error)
    else:
        return decoded if decoded.shape == pixels.shape else None
    # libjpeg meets the rows that we left out, or a camera's padding, after it has filled the buffer.
    if complaint.endswith("extraneous bytes before marker 0xd9") and not suspect:
        return pixels
    if complaint.startswith(("Corrupt JPEG data", "Premature end")):
        raise Rejected(Status.corrupt)
    return None


def encode(pixels: Pixels) -> bytes:
    """A baseline JPEG of RGB or RGBX pixels."""
    jpeg: bytes = simplejpeg.encode_jpeg(pixels, QUALITY, "RGBX"[: pixels.shape[2]], "420")
    return jpeg
