"""Descriptors as arrays, with a row for each."""

import numpy as np
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError

Floats = NDArray[np.float32]
_LONGEST = 1e15


def lengths(descriptors: Floats) -> Floats:
    """To divide by: that of a row of zeros is just above 0."""
    return np.asarray(np.maximum(np.sqrt(np.einsum("ij,ij->i", descriptors, descriptors)), np.float32(1e-30)))


def check_descriptors(descriptors: Floats, source: object) -> Floats:
    """Return descriptors whose products float32 can hold, and refuse any others."""
    with np.errstate(over="ignore", invalid="ignore"):
        norms = lengths(descriptors)
    if not np.isfinite(norms).all() and not np.isfinite(descriptors).all():
        raise OcularshardsError(f"{source} gives descriptors that are not finite.")
    if (norms > _LONGEST).any() or descriptors[norms < 1 / _LONGEST].any():
        raise OcularshardsError(f"{source} gives descriptors too large or small for float32. Scale them to length 1.")
    return descriptors


def unit_length(descriptors: Floats) -> Floats:
    return np.asarray(descriptors / lengths(descriptors)[:, None])
