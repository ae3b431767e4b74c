"""Descriptors in a nameless file: written in any order, and read in runs, so that memory does not grow with them."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError


class DescriptorSpool:
    def __init__(self, folder: Path):
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (closed by __exit__)
        self.length = 0

    def write(self, places: Iterable[int], descriptors: NDArray[np.float32]) -> None:
        if self.length not in (0, descriptors.shape[1]):
            raise OcularshardsError(
                f"Descriptors of {self.length} and {descriptors.shape[1]} values cannot be matched."
            )
        self.length = descriptors.shape[1]
        try:
            for place, descriptor in zip(places, np.ascontiguousarray(descriptors, np.float32), strict=True):
                self._file.seek(4 * self.length * place)
                if self._file.write(descriptor.data) < descriptor.nbytes:
                    raise OSError(0, "No space left on device")
        except OSError as error:
            raise OcularshardsError(f"Cannot write to {self._folder}: {error.strerror}.") from None

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        descriptors = np.empty((stop - start, self.length), np.float32)
        self._file.seek(4 * self.length * start)
        self._file.readinto(descriptors.data.cast("B"))
        return descriptors

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
