"""A photo in any format, seen upright and resampled without aliasing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from ocularshards.cropping import jpeg
from ocularshards.cropping.batching import next_step
from ocularshards.cropping.geometry import Affine
from ocularshards.cropping.jpeg import Pixels
from ocularshards.cropping.resizing import bicubic
from ocularshards.cropping.status import MAX_SIDE, Rejected, Status, check_size
from ocularshards.errors import OcularshardsError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 512 << 20
_ORIENTATION = 0x0112
_OVERVIEW_SIDE = 256
_UPRIGHT = Affine(1, 0, 0, 0, 1, 0)
_INVERSE_LINEAR = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


class _Warp(NamedTuple):
    """How much of a photo is decoded for a view of it, and how that is resampled."""

    shrink: int
    rows: int
    matrix: NDArray[np.float64]
    width: int
    height: int
    # The samples along each side of a pixel.
    samples: int


class Photo:
    """A photo that is decoded as views of it are asked for. Coordinates are upright, after its EXIF rotation.

    It raises `Rejected` for a file that is no usable image. Pillow is imported only for what libjpeg cannot read.
    """

    def __init__(self, data: bytes | NDArray[Any] | Image, name: str = "a photo", *, swapped: bool = False):
        """Take a file's bytes, or pixels. With `swapped`, red and blue are in each other's places."""
        self._data, self._name, self._swapped = data if isinstance(data, bytes) else b"", name, swapped
        self._header = jpeg.read_header(self._data)
        self._image: Image | None = None
        if self._header is None:
            from ocularshards.cropping.decoding import decode

            with self._trying("decode"):
                self._image = decode(data, None)
            width, height = self._image.size
            orientation = self._image.info["orientation"]
        else:
            width, height = self._header.width, self._header.height
            check_size(width, height)
            orientation = _orientation(self._header.exif) if self._header.exif else 1
        self._to_stored = _stored_view(orientation, width, height)
        self.width, self.height = (height, width) if self._to_stored.a == 0 else (width, height)
        self._whole: dict[int, Pixels] = {}

    def warp(self, view: Affine, width: int, height: int, *, exact: bool = True) -> Pixels:
        """Return RGBX pixels of a picture whose coordinates `view` takes to the photo's. Outside the photo it is black.

        A detector, which minds neither a little aliasing nor fine detail, saves time with `exact=False`.
        """
        warp = self._plan(view, width, height, exact)
        return self._resample(self._pixels(warp.shrink, warp.rows), warp)

    async def warp_in_turn(self, view: Affine, width: int, height: int, *, exact: bool = True) -> Pixels:
        """Return what `warp` does, in steps that all the photos of a group take together."""
        warp = self._plan(view, width, height, exact)
        await next_step()
        warped = self._resample(self._pixels(warp.shrink, warp.rows), warp)
        await next_step()
        return warped

    def _plan(self, view: Affine, width: int, height: int, exact: bool) -> _Warp:
        view = view if self._to_stored is _UPRIGHT else self._to_stored.after(view)
        scale = view.scale
        # Inexact views decode the whole photo, and no coarser than an overview, so that most share one decode.
        shrink = _shrink_for(scale if exact else min(scale, max(self.width, self.height) / _OVERVIEW_SIDE))
        lowest = view.f + max(view.d * -0.5, view.d * (width - 0.5)) + max(view.e * -0.5, view.e * (height - 0.5))
        rows = math.ceil(lowest) + 2 * shrink if exact else MAX_SIDE
        # A warp reads the four nearest pixels only, so whatever shrinking is left is done by supersampling.
        # Up to 1.3, those four smooth about as much as the mean over the pixel's whole area would.
        samples = max(1, math.ceil(scale / shrink - 0.3)) if exact else 1
        if shrink > 1:
            view = Affine.zoom(1 / shrink).after(view)
        if samples > 1:
            view = view.after(Affine.zoom(1 / samples))
        return _Warp(shrink, rows, np.array((view[:3], view[3:])), width, height, samples)

    def _resample(self, pixels: Pixels, warp: _Warp) -> Pixels:
        _, _, matrix, width, height, samples = warp
        with self._trying("resample"):
            warped = cv2.warpAffine(pixels, matrix, (width * samples, height * samples), flags=_INVERSE_LINEAR)
        if samples > 1:
            warped = cv2.resize(warped, (width, height), interpolation=cv2.INTER_AREA)
        return cast(Pixels, cv2.cvtColor(warped, cv2.COLOR_BGRA2RGBA) if self._swapped else warped)

    async def resized(self, size: int) -> Pixels:
        """Return RGB pixels of the whole photo in the middle of a black square, as Pillow's bicubic filter gives."""
        longest = max(self.width, self.height)
        shrink = _shrink_for(longest / (2 * size))
        await next_step()
        pixels = self._pixels(shrink, MAX_SIDE)
        await next_step()
        width, height = (max(1, round(size * side / longest)) for side in (self.width, self.height))
        with self._trying("resample"):
            if (turn := self._to_stored) is not _UPRIGHT:
                across, down = (turn.a, turn.e) if turn.a else (turn.b, turn.d)
                pixels = pixels[:: int(down), :: int(across)]
                pixels = np.ascontiguousarray(pixels if turn.a else pixels.transpose(1, 0, 2))
            rgb = cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGB if self._swapped else cv2.COLOR_RGBA2RGB))
            resized = bicubic(rgb, self.width / shrink, self.height / shrink, width, height)
        await next_step()
        left, top = (size - width) // 2, (size - height) // 2
        square = cv2.copyMakeBorder(resized, top, size - height - top, left, size - width - left, cv2.BORDER_CONSTANT)
        return cast(Pixels, square)

    def _pixels(self, shrink: int, rows: int) -> Pixels:
        """Return RGBX pixels of the stored photo at 1/`shrink` size, for at least its top `rows` rows."""
        if (pixels := self._whole.get(shrink)) is not None:
            return pixels
        with self._trying("decode"):
            if self._header is not None and (pixels := jpeg.decode(self._data, self._header, shrink, rows)) is not None:
                if len(pixels) * shrink < self._header.height:
                    return pixels
            else:
                from ocularshards.cropping.decoding import decode, reduced

                self._image = self._image or decode(self._data, self._header)
                pixels = reduced(self._image, shrink)
        self._whole[shrink] = pixels
        return pixels

    @contextmanager
    def _trying(self, work: Literal["decode", "resample"]) -> Iterator[None]:
        """Make a lack of memory an error. To drop a photo for it would tie a set to its machine."""
        try:
            yield
        except (MemoryError, cv2.error) as error:
            if isinstance(error, MemoryError) or error.code == cv2.Error.StsNoMem:
                lack = f"There is not enough memory to {work} {self._name}. Shrink it, or allow more."
                raise OcularshardsError(lack) from None
            if work == "decode":
                raise Rejected(Status.corrupt) from None
            raise


def _shrink_for(scale: float) -> int:
    """Return the most that libjpeg can shrink by while it decodes, short of `scale`."""
    return 8 if scale >= 8 else 4 if scale >= 4 else 2 if scale >= 2 else 1


def _orientation(block: bytes) -> object:
    from PIL import Image

    exif = Image.Exif()
    try:
        exif.load(block)
        return exif.get(_ORIENTATION, 1)
    except Exception:  # Pillow raises many kinds for broken metadata, which viewers ignore too.
        return 1


def _stored_view(orientation: object, width: int, height: int) -> Affine:
    """Return the map from the upright photo to the stored one, which is `width` by `height`."""
    if orientation not in (2, 3, 4, 5, 6, 7, 8):
        return _UPRIGHT
    across, left = (-1, width - 1) if orientation in (2, 3, 7, 8) else (1, 0)
    down, top = (-1, height - 1) if orientation in (3, 4, 6, 7) else (1, 0)
    if orientation in (5, 6, 7, 8):
        return Affine(0, across, left, down, 0, top)
    return Affine(across, 0, left, 0, down, top)
