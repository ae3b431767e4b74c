"""Contact sheets, which show a set's crops side by side in one picture."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from ocularshards.base.files import SIGNATURE, StrPath, guard_file, local_path, publishing
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.statistics import mean_crop, sample_crops

_COLUMNS, _ROWS, _GAP = 12, 6, 2


def preview(folder: StrPath, sheet: StrPath) -> None:
    """Write a contact sheet: the mean crop at double size with the place of the eye marked, then a sample of crops.

    Args:
        folder: The set's folder or URL.
        sheet: The PNG or JPEG file to write.
    """
    shards, sheet = ShardSet(folder), local_path(sheet)
    guard_file(sheet, ".png", ".jpg", ".jpeg")
    size = shards.manifest.options.size
    cell, double = size + _GAP, 2 * size + _GAP
    canvas = np.full((_ROWS * cell - _GAP, _COLUMNS * cell - _GAP, 3), 255, np.uint8)
    mean = cv2.resize(mean_crop(shards).round().astype(np.uint8), (double, double), interpolation=cv2.INTER_CUBIC)
    if shards.manifest.options.crop == "eyes":
        cv2.drawMarker(mean, (double // 2, double // 2), (0, 255, 0), cv2.MARKER_CROSS, 12)
    cv2.putText(mean, "mean", (6, double - 8), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1, cv2.LINE_AA)
    canvas[:double, :double] = mean
    cells = [(row, column) for row in range(_ROWS) for column in range(_COLUMNS) if max(row, column) > 1]
    for (row, column), crop in zip(cells, sample_crops(shards, len(cells)), strict=False):
        canvas[row * cell : row * cell + size, column * cell : column * cell + size] = crop
    _save(sheet, canvas)


def write_sheet(path: Path, rows: Sequence[Sequence[NDArray[np.uint8] | str]], side: int = 96) -> None:
    """Write a grid whose cells are crops, or short words in ASCII."""
    cell = side + _GAP
    canvas = np.full((len(rows) * cell, max(map(len, rows)) * cell, 3), 255, np.uint8)
    for top, row in zip(range(0, len(canvas), cell), rows, strict=True):
        for left, content in zip(count(0, cell), row):
            if isinstance(content, str):
                place = (left + 6, top + side // 2)
                cv2.putText(canvas, content, place, cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)
            else:
                canvas[top : top + side, left : left + side] = cv2.resize(
                    content, (side, side), interpolation=cv2.INTER_AREA
                )
    _save(path, canvas)


def _save(path: Path, canvas: NDArray[np.uint8]) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", SIGNATURE)
    kind = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    with publishing(path) as partial:
        Image.fromarray(canvas).save(partial, kind, pnginfo=text, compress_level=1, comment=SIGNATURE, quality=95)
