"""How much crops are varied, and the arguments of DALI's operators for given random draws."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ocularshards.base.records import Record, check_fields
from ocularshards.options import Fraction

Doubles = NDArray[np.float64]


class Draws(NamedTuple):
    """Uniform numbers in [0, 1), one of each for each crop. Stored runs depend on their order and their count."""

    crop_x: Doubles
    crop_y: Doubles
    turn: Doubles
    scale: Doubles
    shift_x: Doubles
    shift_y: Doubles
    brightness: Doubles
    contrast: Doubles
    grey: Doubles
    saturation: Doubles
    hue: Doubles
    blur: Doubles
    sigma: Doubles
    low_resolution: Doubles
    resolution: Doubles
    erase: Doubles
    erase_width: Doubles
    erase_top: Doubles
    erase_left: Doubles
    flip: Doubles


DRAWS = len(Draws._fields)


class Augmentation(Record, frozen=True):
    """How much crops are varied. Each amount is the most that is drawn. The defaults change nothing."""

    # The largest rotation, in degrees.
    turn: Annotated[float, Meta(ge=0, le=180)] = 0.0
    # The largest change of size, as a share.
    scale: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    # The largest shift, as a share of the crop's side.
    shift: Fraction = 0.0
    # The largest change of brightness, as a share.
    brightness: Fraction = 0.0
    # The largest change of contrast, as a share.
    contrast: Fraction = 0.0
    # The largest change of saturation, as a share.
    saturation: Fraction = 0.0
    # The largest change of hue, in degrees.
    hue: Annotated[float, Meta(ge=0, le=180)] = 0.0
    # The share of crops that are made grey.
    grey: Fraction = 0.0
    # The share of crops that are blurred.
    blur: Fraction = 0.0
    # The share of crops that are shrunk and enlarged again.
    low_resolution: Fraction = 0.0
    # The share of crops in which a rectangle is erased.
    erase: Fraction = 0.0
    # The share of crops that are mirrored.
    flip: Fraction = 0.0
    # Face crops are stored larger than the network's input: take it from anywhere rather than from the middle.
    random_crop: bool = False

    def __post_init__(self) -> None:
        check_fields(self)

    def arguments(self, draws: NDArray[np.float64], size: int) -> dict[str, NDArray[Any]]:
        """Return the arguments of the operators that are switched on, with a row for each crop."""
        draw = Draws(*draws.T)
        found: dict[str, NDArray[Any]] = {}
        if self.random_crop:
            found |= {"crop_x": draw.crop_x, "crop_y": draw.crop_y}
        if self.turn or self.scale or self.shift:
            found["matrix"] = self._matrices(draw, size)
        if self.brightness or self.contrast or self.saturation or self.hue or self.grey:
            found["brightness"] = 1 + self.brightness * _signed(draw.brightness)
            found["contrast"] = 1 + self.contrast * _signed(draw.contrast)
            found["saturation"] = np.where(draw.grey < self.grey, 0, 1 + self.saturation * _signed(draw.saturation))
            found["hue"] = self.hue * _signed(draw.hue)
        if self.blur:
            # DALI takes a sigma of 0 as "derive it from the window", so a tiny one stands for none.
            found["sigma"] = np.where(draw.blur < self.blur, 0.5 + 1.5 * draw.sigma, 0.05)
        if self.low_resolution:
            factor = np.where(draw.low_resolution < self.low_resolution, 0.25 + 0.5 * draw.resolution, 1)
            found["reduced"] = np.round(size * factor)
        if self.erase:
            # The draw that decides whether to erase is stretched to give the height too.
            height = np.where(draw.erase < self.erase, 0.15 + 0.3 * draw.erase / self.erase, 0)
            shape = np.stack([height, 0.15 + 0.3 * draw.erase_width], axis=1)
            corner = np.stack([draw.erase_top, draw.erase_left], axis=1)
            found |= {"erase_shape": shape * size, "erase_anchor": corner * (1 - shape) * size}
        found = {name: np.ascontiguousarray(values, np.float32) for name, values in found.items()}
        if self.flip:
            found["mirror"] = (draw.flip < self.flip).astype(np.int32)
        return found

    def _matrices(self, draw: Draws, size: int) -> Doubles:
        """Return N × 2 × 3 matrices: a turn and a zoom about the middle, and a shift."""
        angle = np.radians(self.turn * _signed(draw.turn))
        zoom = 1 + self.scale * _signed(draw.scale)
        cos, sin, middle = np.cos(angle) * zoom, np.sin(angle) * zoom, size / 2
        x = middle + self.shift * size * _signed(draw.shift_x)
        y = middle + self.shift * size * _signed(draw.shift_y)
        entries = [cos, -sin, x - middle * (cos - sin), sin, cos, y - middle * (sin + cos)]
        return np.stack(entries, axis=1).reshape(-1, 2, 3)


def _signed(uniform: Doubles) -> Doubles:
    """Map draws from [0, 1) to [−1, 1)."""
    return 2 * uniform - 1
