"""How much crops are varied, and the arguments of DALI's operators for given random draws."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ocularshards.records import Record

Fraction = Annotated[float, Meta(ge=0, le=1)]
DRAWS = 20


class Augmentation(Record, frozen=True):
    """Each amount is the most that is drawn. The defaults change nothing."""

    turn: Annotated[float, Meta(ge=0, le=180)] = 0.0  # degrees
    scale: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    shift: Fraction = 0.0  # of the crop's side
    brightness: Fraction = 0.0
    contrast: Fraction = 0.0
    saturation: Fraction = 0.0
    hue: Annotated[float, Meta(ge=0, le=180)] = 0.0  # degrees
    # The rest are the shares of crops that are treated.
    grey: Fraction = 0.0
    blur: Fraction = 0.0
    low_resolution: Fraction = 0.0
    erase: Fraction = 0.0
    flip: Fraction = 0.0
    # Face crops are stored larger than the network's input: take it from anywhere rather than from the middle.
    random_crop: bool = False

    def arguments(self, draws: NDArray[np.float64], size: int) -> dict[str, NDArray[Any]]:
        """A row for each crop, for the operators that are switched on."""
        unit, signed = draws.T, 2 * draws.T - 1
        found: dict[str, NDArray[Any]] = {}
        if self.random_crop:
            found |= {"crop_x": unit[0], "crop_y": unit[1]}
        if self.turn or self.scale or self.shift:
            angle, zoom = np.radians(self.turn * signed[2]), 1 + self.scale * signed[3]
            cos, sin, middle = np.cos(angle) * zoom, np.sin(angle) * zoom, size / 2
            x, y = middle + self.shift * size * signed[4:6]
            rows = [cos, -sin, x - middle * (cos - sin), sin, cos, y - middle * (sin + cos)]
            found["matrix"] = np.stack(rows, axis=1).reshape(-1, 2, 3)
        if self.brightness or self.contrast or self.saturation or self.hue or self.grey:
            found["brightness"], found["contrast"] = 1 + self.brightness * signed[6], 1 + self.contrast * signed[7]
            found["saturation"] = np.where(unit[8] < self.grey, 0, 1 + self.saturation * signed[9])
            found["hue"] = self.hue * signed[10]
        if self.blur:
            # DALI takes a sigma of 0 as "derive it from the window", so a tiny one stands for none.
            found["sigma"] = np.where(unit[11] < self.blur, 0.5 + 1.5 * unit[12], 0.05)
        if self.low_resolution:
            found["reduced"] = np.round(size * np.where(unit[13] < self.low_resolution, 0.25 + 0.5 * unit[14], 1))
        if self.erase:
            # The share that decides whether to erase is stretched to give the height too.
            height = np.where(unit[15] < self.erase, 0.15 + 0.3 * unit[15] / self.erase, 0)
            shape = np.stack([height, 0.15 + 0.3 * unit[16]], axis=1)
            found |= {"erase_shape": shape * size, "erase_anchor": draws[:, 17:19] * (1 - shape) * size}
        found = {name: np.ascontiguousarray(values, np.float32) for name, values in found.items()}
        return found | ({"mirror": (unit[19] < self.flip).astype(np.int32)} if self.flip else {})
