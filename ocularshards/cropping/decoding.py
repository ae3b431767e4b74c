"""Decoding what libjpeg alone cannot: any file, array or image of Pillow's, of any depth, to 8 bits on black."""

import io
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from ocularshards.cropping import jpeg
from ocularshards.cropping.jpeg import Pixels
from ocularshards.cropping.status import Rejected, Status, check_size

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_TIFF = tuple(TiffImagePlugin.PREFIXES)
# A PNG of 16 bits, or a PPM whose white is 65535.
_SIXTEEN_BITS = re.compile(rb"\x89PNG.{20}\x10|P6([\s\d]|#[^\n]*+)*?\s65535\s", re.DOTALL)
# A large picture is converted in strips of so many pixels, so that it is never in memory twice.
_STRIP = 1 << 21
# The range of deep pixels is judged by at most so many values.
_SAMPLE = 1 << 17


def decode(data: bytes | NDArray[Any] | Image.Image, header: jpeg.Header | None) -> Image.Image:
    """Return opaque pixels of 8 bits as they are stored, with the EXIF orientation in `info`."""
    try:
        if isinstance(data, bytes):
            image = _read(data, header)
        elif isinstance(data, np.ndarray):
            image = Image.fromarray(_to_8_bits(data))
        else:
            check_size(*data.size)
            image = data.copy()
        check_size(*image.size)
        # Read after loading, because Pillow turns a TIFF itself and then drops the tag.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_to_8_bits(np.asarray(image)))
        if image.has_transparency_data:
            image = image if image.mode == "RGBA" else image.convert("RGBA")
            for box in _strips(*image.size):
                strip = image.crop(box)
                image.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "black"), strip), box)
        elif image.mode not in ("L", "RGB"):
            image = image.convert("RGB")
    except Image.DecompressionBombError:
        raise Rejected(Status.too_large) from None
    except OSError, SyntaxError, ValueError, EOFError, TypeError, LookupError, struct.error:
        raise Rejected(Status.corrupt) from None
    image.info["orientation"] = orientation
    return image


def reduced(image: Image.Image, shrink: int) -> Pixels:
    """Return the RGBX pixels of what `decode` gave, each the mean of a square of `shrink` × `shrink`."""
    pixels = np.empty((-(-image.height // shrink), -(-image.width // shrink), 4), np.uint8)
    for box in _strips(*image.size):
        strip = image.crop(box).convert("RGBX").reduce(shrink)
        pixels[box[1] // shrink :][: strip.height] = np.asarray(strip)
    return pixels


def _to_8_bits(values: NDArray[Any]) -> Pixels:
    """Return grey, RGB or RGBA pixels of any type as bytes, as bright as a copy that was saved in 8 bits."""
    if values.dtype == np.uint8:
        return values
    if values.shape[2:] == (4,):
        return np.dstack([_to_8_bits(values[..., :3]), _to_8_bits(values[..., 3])])
    height, width = values.shape[:2]
    step = math.ceil(math.sqrt(values.size / _SAMPLE))
    black, white = _range_of(values[::step, ::step])
    pixels = np.empty(values.shape, np.uint8)
    for _, top, _, bottom in _strips(width, height):
        levels = (values[top:bottom].astype(np.float32) - black) * (256 / (white - black))
        pixels[top:bottom] = np.fmin(np.fmax(levels, 0), 255)
    return pixels


def _range_of(values: NDArray[Any]) -> tuple[float, float]:
    """Return the values that stand for black and for white, which cameras seldom record.

    White is the least power of 4 that holds the values: 1, or that of 8, 10, 12, 14 or 16 bits. So the photos of one
    camera share it, unless one has nothing brighter than a quarter of it.
    """
    found, counts = np.unique(values, return_counts=True)
    levels = found.astype(np.float64)
    # Cameras mark the pixels that failed with these.
    valid = np.isfinite(levels) & (levels != 0) & (levels != 65535)
    if not valid.any():
        return 0, 65536
    levels, counts = levels[valid], counts[valid]
    low, high = levels[np.searchsorted(counts.cumsum(), np.multiply((0.01, 0.99), counts.sum()))]
    # Hot pixels say nothing of the range, and filters make floats overshoot it.
    levels = levels[levels <= 8 * max(high, -low)]
    peak = max(levels[-1], -low) / (1.1 if values.dtype.kind == "f" else 1)
    # Pixels that were centred, as for a network, run from −white to white.
    centred = bool(low < -high / 4)
    if len(levels) > 8:
        # Levels that were spread out from 8 bits or more show the range in a dark photo too.
        peak = max(peak, (100 if centred else 200) * np.diff(levels).min())
    white = 4.0 ** (math.floor(math.log2(peak) / 2) + 1)
    if values.dtype.kind != "f":
        white = min(max(white, 256), np.iinfo(values.dtype).max + 1)
    elif white == 1 / 4:
        # Floats from 0 to 1 are far more usual than 14 bits over 65535.
        white = 1
    return -white * centred, white


def _read(data: bytes, header: jpeg.Header | None) -> Image.Image:
    if data.startswith(_TIFF) and _is_deep_tiff(data):
        return _read_deep(data)
    image = Image.open(io.BytesIO(jpeg.tidied(data, header) if header else data), formats=_FORMATS)
    check_size(*image.size)
    if image.mode.startswith("RGB") and _SIXTEEN_BITS.match(data[:256]):
        deep = _read_deep(data)
        # Pillow decodes the whole file to look for these.
        deep.info["exif"] = image.getexif().tobytes() if b"eXIf" in data else b""
        return deep
    image.load()
    if header and jpeg.lacks_pixels(data, header, np.asarray(image)):
        raise Rejected(Status.corrupt)
    return image


def _is_deep_tiff(data: bytes) -> bool:
    """Return whether a TIFF has deep pixels that Pillow would misread, and reject one that is too large."""
    file = io.BytesIO(data)
    tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(16 if b"+" in data[2:4] else 8))
    file.seek(tags.next)
    tags.load(file)
    check_size(tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
    bits = tags.get(ExifTags.Base.BitsPerSample, (1,))
    # Pillow reads unsigned greys of 16 bits rightly, and knows more kinds of compression.
    is_plain = bits == (16,) and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,)
    return bits[0] >= 16 and not is_plain and tags.get(ExifTags.Base.PhotometricInterpretation) in (1, 2)


def _read_deep(data: bytes) -> Image.Image:
    """Decode with OpenCV, because Pillow keeps only the high byte of colours, and has no mode for most floats."""
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise Rejected(Status.corrupt)
    pixels = _to_8_bits(values)
    if pixels.ndim == 3:
        pixels[..., [0, 2]] = pixels[..., [2, 0]]
    return Image.fromarray(pixels)


def _strips(width: int, height: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield boxes of whole rows, each of which begins at a multiple of 8."""
    rows = 8 * math.ceil(_STRIP / 8 / width)
    return ((0, top, width, min(top + rows, height)) for top in range(0, height, rows))
