"""The fast way through a JPEG: read its header, and decode no more rows and no more detail than a crop needs."""

import math
import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from ocularshards.cropping.status import Rejected, Status

Pixels = NDArray[np.uint8]
QUALITY = 95
_BASELINE, _PROGRESSIVE, _SCAN, _RESTARTS, _APP1 = 0xC0, 0xC2, 0xDA, 0xDD, 0xE1
_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_LOST_BLOCK = bytes(512)
# Zeros that end at a restart marker or at the picture's end. The first few may be data.
_PADDING = re.compile(rb"(?<!\0)(\0{8})\0{504,}+(?=\xff[\xd0-\xd9])")
# libjpeg's warnings that pixels are lost. Its others leave the picture whole.
_LOSSES = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class Header(NamedTuple):
    width: int
    height: int
    channels: int
    exif: bytes
    # Where the frame's header and the first scan begin.
    frame: int
    scan: int
    # The blocks between two restart markers, or 0.
    interval: int
    # Where the height is written, if the file is one run of rows from top to bottom.
    height_offset: int | None


def read_header(data: bytes) -> Header | None:
    """Return the header of an 8-bit JPEG. Anything else gives None, and is Pillow's to read."""
    if not data.startswith(b"\xff\xd8"):
        return None
    position, last, exif, frame, interval = 2, len(data) - 10, b"", 0, 0
    # Decoders skip stray bytes between segments.
    while (found := _MARKER.search(data, position)) and (position := found.start()) <= last:
        marker, length = data[position + 1], 256 * data[position + 2] + data[position + 3]
        if _BASELINE <= marker <= _PROGRESSIVE:
            frame = position
        elif marker == _APP1 and not exif and data.startswith(b"Exif\0\0", position + 4):
            exif = data[position + 4 : position + 2 + length]
        elif marker == _RESTARTS:
            interval = int.from_bytes(data[position + 4 : position + 6])
        elif marker == _SCAN and frame:
            kind, _, bits, height, width, channels = struct.unpack_from(">BHBHHB", data, frame + 1)
            if bits != 8 or not width or not height:
                return None
            one_run = kind != _PROGRESSIVE and data[position + 4] == channels and not interval
            return Header(width, height, channels, exif, frame, position, interval, frame + 5 if one_run else None)
        position += 2 + length
    return None


def tidied(data: bytes, header: Header) -> bytes:
    """Return the JPEG with an end marker and without long padding. No pixel changes, and a cut still shows."""
    if data.rfind(_END, header.scan) < 0:
        data += _END
    return data[: header.scan] + _PADDING.sub(rb"\1", data[header.scan :])


def decode(data: bytes, header: Header, shrink: int, rows: int) -> Pixels | None:
    """Return RGBX pixels at 1/`shrink` size, for at least the top `rows` rows. None leaves an oddity to Pillow."""
    if header.channels not in (1, 3):
        return None
    # Only a decode to the very end tells a cut, or a block lost by a disk, from a whole picture.
    unusual = data.rfind(_END, header.scan) < 0 or data.find(_LOST_BLOCK, header.scan) >= 0
    source, height = bytearray(tidied(data, header) if unusual else data), header.height
    if header.height_offset is not None and not unusual:
        height = min(height, max(shrink, -(-rows // shrink) * shrink))
        source[header.height_offset : header.height_offset + 2] = height.to_bytes(2)
    shape = -(-height // shrink), -(-header.width // shrink), 4
    # libjpeg writes aligned rows past the processor's caches, and the warp would wait for them. So none is aligned.
    pixels = np.empty(math.prod(shape) + 1, np.uint8)[1:].reshape(shape)
    try:
        # Smoothing the colour planes would be lost on crops, which store colour at half size again.
        decoded: Pixels = simplejpeg.decode_jpeg(
            source, "RGBX", fastupsample=True, min_height=pixels.shape[0], min_width=pixels.shape[1], buffer=pixels
        )
    except ValueError as error:
        complaint = str(error).lower()
    else:
        return decoded if decoded.shape == pixels.shape else None
    # Zeros in the midst of a picture decode to too many blocks, which leaves bytes over.
    gap = unusual and source.find(_LOST_BLOCK, header.scan, source.find(_END, header.scan)) >= 0
    if any(loss in complaint for loss in _LOSSES) or (gap and "extraneous" in complaint):
        raise Rejected(Status.corrupt)
    # libjpeg meets the rows that we left out, or a camera's padding, after it has filled the buffer.
    return pixels if complaint.endswith("extraneous bytes before marker 0xd9") else None


def lacks_pixels(data: bytes, header: Header, pixels: Pixels) -> bool:
    """Return whether a lenient decoder had to make some of these up. libjpeg's first warning hides any later one.

    Where data runs out, the blocks up to the next restart marker or the end are all mid-grey.
    """
    if data[header.frame + 1] == _PROGRESSIVE and data.rfind(_END, header.scan) < 0:
        return True
    factors = data[header.frame + 11 : header.frame + 10 + 3 * header.channels : 3] if header.channels > 1 else b"\x11"
    width, height = 8 * max(each >> 4 for each in factors), 8 * max(each & 15 for each in factors)
    if not 0 < width <= header.width or not 0 < height <= header.height:
        return False
    across, down = -(-header.width // width), -(-header.height // height)
    step = header.interval or across * down
    rows, columns = np.divmod(np.append(np.arange(step - 1, across * down, step), across * down - 1), across)
    # Whole blocks only, and not their edges, where colour is blended with the neighbours'.
    tops = np.minimum(rows, header.height // height - 1) * height
    lefts = np.minimum(columns, header.width // width - 1) * width
    inside = pixels[
        tops[:, None, None] + np.arange(2, height - 2)[:, None], lefts[:, None, None] + np.arange(2, width - 2)
    ]
    # Pillow inverts CMYK.
    return bool((inside.reshape(len(tops), -1) == (127 if header.channels == 4 else 128)).all(axis=1).any())


def encode(pixels: Pixels) -> bytes:
    """Return a baseline JPEG of RGB or RGBX pixels."""
    jpeg: bytes = simplejpeg.encode_jpeg(pixels, QUALITY, "RGBX"[: pixels.shape[2]], "420")
    return jpeg
