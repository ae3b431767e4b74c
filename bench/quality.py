"""How close a set's crops are to an exact resampling of their photos."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from ocularshards import ShardSet

_SAMPLES = 8


def exact_crop(photo: NDArray[np.uint8], eyes: NDArray[np.float64], side: str) -> NDArray[np.float32]:
    """The mean of 8×8 cubic samples in each pixel.

    Written apart from the package's geometry, so that it checks that too.
    """
    along = (eyes[1] - eyes[0]) / 113
    down = np.array([-along[1], along[0]])
    eye, across = (eyes[1], -along) if side == "left" else (eyes[0], along)
    steps = (np.arange(113 * _SAMPLES) + 0.5) / _SAMPLES - 0.5 - 56
    places = (eye + steps[None, :, None] * across + steps[:, None, None] * down).astype(np.float32)
    fine = cv2.remap(photo.astype(np.float32), places[..., 0], places[..., 1], cv2.INTER_CUBIC)
    return np.asarray(cv2.resize(fine, (113, 113), interpolation=cv2.INTER_AREA).clip(0, 255), np.float32)


def median_psnr(shards: ShardSet, photos: Path, count: int = 60) -> float:
    faces = shards.table("faces.parquet", columns=["source", "p1x", "p1y", "p2x", "p2y"]).to_pylist()
    eyes = {face.pop("source"): np.reshape(list(face.values()), (2, 2)) for face in faces}
    index, values = shards.index("source", "side").to_pylist(), []
    for row in np.random.default_rng(0).choice(len(shards), min(count, len(shards)), replace=False).tolist():
        source, side = index[row].values()
        photo = np.asarray(cv2.imread(str(photos / f"{source}.jpg"), cv2.IMREAD_COLOR_RGB), np.uint8)
        values.append(10 * np.log10(255**2 / np.mean((exact_crop(photo, eyes[source], side) - shards[row][0]) ** 2)))
    return float(np.median(values))
