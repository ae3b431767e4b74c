"""Face detection networks on ONNX Runtime: insightface's kind (SCRFD) and RetinaFace."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from ocularshards.cropping.jpeg import Pixels
from ocularshards.errors import OcularshardsError

Floats = NDArray[np.float32]
THRESHOLD = 0.5
_CUDA = "CUDAExecutionProvider"
# By the number of outputs: the strides, and the anchors at each place.
_SCRFD_LAYOUTS = {9: ((8, 16, 32), 2), 15: ((8, 16, 32, 64, 128), 1)}
_RETINAFACE_SIZES = {8: (16, 32), 16: (64, 128), 32: (256, 512)}


@dataclass(frozen=True, slots=True)
class Candidates:
    """Overlapping detections, in the pixels of the network's input."""

    scores: Floats
    centres: Floats
    heights: Floats
    landmarks: Floats


def cuda_is_installed() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


class Network:
    """One thread on the CPU, or the GPU numbered `gpu`."""

    def __init__(self, path: Path, gpu: int | None):
        try:
            model = onnx.load(path)
            declared = [dimension.dim_value for dimension in model.graph.input[0].type.tensor_type.shape.dim]
        except Exception as error:  # onnx lets protobuf's errors through.
            raise OcularshardsError(f"{path} is not an ONNX model: {error}") from None
        self._outputs = len(model.graph.output)
        if self._outputs not in (3, *_SCRFD_LAYOUTS) or len(declared) != 4 or declared[1] != 3:
            raise OcularshardsError(f"{path} is not a SCRFD or RetinaFace detector with five landmarks.")
        self._input = model.graph.input[0].name
        # Set where the graph has its input size built in. Most only declare one, and run at any.
        self.fixed_shape: tuple[int, int] | None = None
        self._session = _session(_with_free_size(model), gpu, path)
        if not self._runs(96, 128):
            self.fixed_shape = (declared[2], declared[3])
            if not all(self.fixed_shape) or not self._runs(*self.fixed_shape):
                raise OcularshardsError(f"{path} does not give the outputs of a SCRFD or RetinaFace detector.")

    def _runs(self, height: int, width: int) -> bool:
        try:
            self(np.zeros((height, width, 4), np.uint8))
        except Exception:  # ONNX Runtime's errors share no narrower base.
            return False
        return True

    def __call__(self, pixels: Pixels) -> Candidates:
        return self._retinaface(pixels) if self._outputs == 3 else self._scrfd(pixels)

    def _run(self, planes: list[Any], means: tuple[float, ...], scale: float) -> list[Floats]:
        blob = np.array([planes], np.float32)
        blob -= np.array(means, np.float32)[:, None, None]
        blob *= scale
        return [output.reshape(-1, output.shape[-1]) for output in self._session.run(None, {self._input: blob})]

    def _scrfd(self, pixels: Pixels) -> Candidates:
        outputs = self._run(list(cv2.split(pixels)[:3]), (127.5,) * 3, 1 / 128)
        strides, count = _SCRFD_LAYOUTS[self._outputs]
        levels = len(strides)
        scores, sides, points = (np.concatenate(outputs[at : at + levels]) for at in (0, levels, 2 * levels))
        anchors = _anchors(*pixels.shape[:2], tuple((stride, (stride,) * count) for stride in strides), 0)
        found = _confident(scores[:, 0], anchors)
        origin, unit, sides = anchors[found, :2], anchors[found, 2:], sides[found]
        return Candidates(
            scores[found, 0],
            np.asarray(origin + (sides[:, 2:] - sides[:, :2]) * unit / 2, np.float32),
            (sides[:, 1] + sides[:, 3]) * unit[:, 0],
            np.tile(origin, 5) + points[found] * unit,
        )

    def _retinaface(self, pixels: Pixels) -> Candidates:
        by_width = {part.shape[1]: part for part in self._run(list(cv2.split(pixels)[2::-1]), (104, 117, 123), 1)}
        scores, boxes, points = by_width[2], by_width[4], by_width[10]
        if abs(scores[0].sum() - 1) > 1e-3:  # Exported without its softmax.
            scores = np.exp(scores - np.logaddexp(scores[:, :1], scores[:, 1:]))
        anchors = _anchors(*pixels.shape[:2], tuple(_RETINAFACE_SIZES.items()), 0.5)
        found = _confident(scores[:, 1], anchors)
        origin, unit = anchors[found, :2], anchors[found, 2:]
        return Candidates(
            scores[found, 1],
            origin + boxes[found, :2] * unit * 0.1,
            np.exp(boxes[found, 3] * 0.2) * unit[:, 0],
            np.tile(origin, 5) + points[found] * unit * 0.1,
        )


def _confident(scores: Floats, anchors: Floats) -> NDArray[np.intp]:
    if len(scores) != len(anchors):
        raise ValueError("the outputs do not match the anchors")
    return np.flatnonzero(scores >= THRESHOLD)


@cache
def _anchors(height: int, width: int, levels: tuple[tuple[int, tuple[int, ...]], ...], offset: float) -> Floats:
    """Rows of x, y and the unit of the regressed offsets, in the order of the network's outputs."""
    return np.array(
        [
            ((column + offset) * stride, (row + offset) * stride, unit)
            for stride, units in levels
            for row in range(-(-height // stride))
            for column in range(-(-width // stride))
            for unit in units
        ],
        np.float32,
    )


def _with_free_size(model: onnx.ModelProto) -> bytes:
    for name, dimension in zip(("height", "width"), model.graph.input[0].type.tensor_type.shape.dim[2:], strict=True):
        dimension.dim_param = name
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return bytes(model.SerializeToString())


def _session(model: bytes, gpu: int | None, path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        onnxruntime.preload_dlls()
        # The default search for the best convolution would run again for each shape of input.
        providers.insert(0, (_CUDA, {"device_id": gpu, "cudnn_conv_algo_search": "HEURISTIC"}))
    try:
        session = onnxruntime.InferenceSession(model, options, providers=providers)
    except Exception as error:
        raise OcularshardsError(f"ONNX Runtime cannot load {path}: {error}") from None
    if gpu is not None and _CUDA not in session.get_providers():
        raise OcularshardsError("ONNX Runtime could not start on the GPU. Mend its CUDA set-up, or pass --device cpu.")
    session.disable_fallback()
    return session
