"""A set's mean crop, and which way its crops face."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ocularshards.shards.shardset import ShardSet


def sample_rows(total: int, count: int) -> list[int]:
    return sorted(np.random.default_rng(0).choice(total, min(count, total), replace=False).tolist())


def mean_crop(shards: ShardSet) -> NDArray[np.float32]:
    """The mean of a fixed sample of up to 512 crops."""
    mean: NDArray[np.float32] = np.mean([shards[row][0] for row in sample_rows(len(shards), 512)], 0, np.float32)
    return mean


def asymmetry(shards: ShardSet) -> list[float]:
    """The mean crop minus its mirror image, at 8×8. Two sets whose crops face opposite ways correlate negatively."""
    grey = cv2.resize(mean_crop(shards).mean(axis=2), (8, 8), interpolation=cv2.INTER_AREA)
    return [round(value, 2) for value in (grey - grey[:, ::-1]).ravel().tolist()]
