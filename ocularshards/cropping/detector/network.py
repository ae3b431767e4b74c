"""Face detection networks: insightface's kind (SCRFD) and RetinaFace. Points are complex numbers, x + yi."""

from dataclasses import dataclass
from functools import cache
from itertools import compress, cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ocularshards.cropping.detector.onnx_graph import Graph, Shape
from ocularshards.cropping.jpeg import Pixels
from ocularshards.errors import OcularshardsError

Floats = NDArray[np.float32]
Points = NDArray[np.complex64]
# For each level of a network, its stride, and the unit of the regressed offsets for each anchor at a place.
Levels = tuple[tuple[int, tuple[int, ...]], ...]
# The least score of a candidate.
_FAINTEST = 0.3
# Nearly all inputs have one of these two shapes, which get sessions of their own.
COARSE, CLOSE_UP = (48, 48), (128, 96)
# By the number of outputs.
_SCRFD_LEVELS: dict[int, Levels] = {
    9: tuple((stride, (stride, stride)) for stride in (8, 16, 32)),
    15: tuple((stride, (stride,)) for stride in (8, 16, 32, 64, 128)),
}
_RETINAFACE_LEVELS: Levels = ((8, (16, 32)), (16, (64, 128)), (32, (256, 512)))
_RETINAFACE_MEANS = np.array([104, 117, 123], np.float32)[:, None, None]


@dataclass(frozen=True, slots=True)
class Candidates:
    """Overlapping detections, in the pixels of the network's input."""

    scores: Floats
    centres: Points
    heights: Floats
    # A row for each of the five, and a column for each detection.
    landmarks: Points


class Network:
    """One thread on the CPU, or the GPU numbered `gpu`."""

    def __init__(self, path: Path, gpu: int | None):
        graph = Graph(path)
        outputs, declared = graph.outputs, graph.declared_shape
        if len(outputs) not in (3, *_SCRFD_LEVELS) or len(declared) != 4 or declared[1] != 3:
            raise OcularshardsError(f"{path} is not a SCRFD or RetinaFace detector with five landmarks.")
        self._graph, self._gpu, self._levels = graph, gpu, _SCRFD_LEVELS.get(len(outputs))
        self._sessions: dict[tuple[Shape | None, bool], tuple[Any, Levels]] = {}
        # Set where the graph has its input size built in. Most only declare one, and run at any.
        self.fixed_shape: Shape | None = None
        failure = self._failure(64, 96)
        if failure and all(declared[2:]):
            self.fixed_shape = (declared[2], declared[3])
            failure = self._failure(*self.fixed_shape)
        if failure:
            raise OcularshardsError(f"{path} does not run as a SCRFD or RetinaFace detector: {failure}")
        # What an input's sides must be multiples of. A graph that doubles its coarser levels needs them whole.
        self.step = 32 if self._failure(48, 80) else 16

    def _failure(self, height: int, width: int) -> Exception | None:
        try:
            self(np.zeros((height, width, 4), np.uint8))
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            return error
        return None

    def __call__(self, pixels: Pixels, *, large: bool = False) -> Candidates:
        """With `large`, faces under 64 px may be missed."""
        planes, (height, width, _) = cv2.split(pixels), pixels.shape
        key = (height, width) if (height, width) in (COARSE, CLOSE_UP) else None, large
        if key not in self._sessions:
            self._sessions[key] = self._session(*key)
        session, levels = self._sessions[key]
        if self._levels is None:
            blob = np.array([planes[2::-1]], np.float32) - _RETINAFACE_MEANS
            return _retinaface(session.run(None, {self._graph.input: blob}), height, width)
        blob = np.array([planes[:3]], np.float32)
        blob -= 127.5
        blob *= 1 / 128
        return _scrfd(session.run(None, {self._graph.input: blob}), height, width, levels)

    def _session(self, shape: Shape | None, large: bool) -> tuple[Any, Levels]:
        """Without the levels of SCRFD that are for faces too small or too large for this input."""
        outputs, levels = self._graph.outputs, self._levels or ()
        wanted = [(stride > 8 or not large) and (shape is None or 4 * stride < max(shape)) for stride, _ in levels]
        names = list(compress(outputs, cycle(wanted))) if levels else outputs
        return self._graph.session(names, shape, self._gpu), tuple(compress(levels, wanted))


def _scrfd(outputs: list[Any], height: int, width: int, levels: Levels) -> Candidates:
    count = len(levels)
    # The usual inputs have one level.
    parts = (
        outputs
        if count == 1
        else [np.concatenate(outputs[at : at + count], axis=None) for at in range(0, 3 * count, count)]
    )
    scores, sides, points = (part.ravel() for part in parts)
    found, origins, units = _confident(scores, *_anchors(height, width, levels, 0))
    # The distances to the left and top, and to the right and bottom.
    before, after = sides.view(np.complex64).reshape(-1, 2)[found].T * units
    landmarks = points.view(np.complex64).reshape(len(scores), 5)[found].T * units + origins
    return Candidates(scores[found], origins + (after - before) / 2, (before + after).imag, landmarks)


def _retinaface(outputs: list[Any], height: int, width: int) -> Candidates:
    by_width = {part.shape[-1]: part.reshape(-1, part.shape[-1]) for part in outputs}
    scores, boxes, points = by_width[2], by_width[4], by_width[10]
    if abs(scores[0].sum() - 1) > 1e-3:  # Exported without its softmax.
        scores = np.exp(scores - np.logaddexp(scores[:, :1], scores[:, 1:]))
    found, origins, units = _confident(scores[:, 1], *_anchors(height, width, _RETINAFACE_LEVELS, 0.5))
    shifts, growths = boxes[found].view(np.complex64).T
    landmarks = points[found].view(np.complex64).T * units * 0.1 + origins
    return Candidates(scores[found, 1], origins + shifts * units * 0.1, np.exp(growths.imag * 0.2) * units, landmarks)


def _confident(scores: Floats, origins: Points, units: Floats) -> tuple[NDArray[np.intp], Points, Floats]:
    if len(scores) != len(origins):
        raise ValueError("the outputs do not match the anchors")
    (found,) = (scores >= _FAINTEST).nonzero()
    return found, origins[found], units[found]


@cache
def _anchors(height: int, width: int, levels: Levels, offset: float) -> tuple[Points, Floats]:
    """Their places and units, in the order of the network's outputs."""
    anchors = [
        (complex(column + offset, row + offset) * stride, unit)
        for stride, units in levels
        for row in range(-(-height // stride))
        for column in range(-(-width // stride))
        for unit in units
    ]
    origins, units = zip(*anchors, strict=True)
    return np.array(origins, np.complex64), np.array(units, np.float32)
