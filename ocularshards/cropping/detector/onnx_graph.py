"""A detector's ONNX file: its graph, freed of its declared size, and sessions of ONNX Runtime for it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.utils
import onnxruntime

from ocularshards.errors import OcularshardsError

Shape = tuple[int, int]
_CUDA = "CUDAExecutionProvider"
_FREE = ("height", "width")


def cuda_is_installed() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


class Graph:
    def __init__(self, path: Path):
        self._path = path
        try:
            self._model = onnx.load(path)
            graph = self._model.graph
            dimensions = graph.input[0].type.tensor_type.shape.dim
        except Exception as error:  # onnx lets protobuf's errors through.
            raise OcularshardsError(f"{path} is not an ONNX model: {error}") from None
        self.input: str = graph.input[0].name
        self.outputs: list[str] = [output.name for output in graph.output]
        self.declared_shape: list[int] = [dimension.dim_value for dimension in dimensions]
        for name, dimension in zip(_FREE, dimensions[2:], strict=False):
            dimension.dim_param = name
        for output in graph.output:
            output.type.tensor_type.ClearField("shape")
        del graph.value_info[:]

    def session(self, outputs: Sequence[str], shape: Shape | None, gpu: int | None) -> Any:
        """On one thread of the CPU, or on the GPU numbered `gpu`. It computes nothing that `outputs` do not need.

        With a `shape` it takes only that height and width, and is a little faster.
        """
        options = onnxruntime.SessionOptions()
        for name, length in zip(_FREE, shape or (), strict=False):
            options.add_free_dimension_override_by_name(name, length)
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        providers: list[Any] = ["CPUExecutionProvider"]
        if gpu is not None:
            onnxruntime.preload_dlls()
            # The default search for the best convolution would run again for each shape of input.
            providers.insert(0, (_CUDA, {"device_id": gpu, "cudnn_conv_algo_search": "HEURISTIC"}))
        try:
            model = onnx.utils.Extractor(self._model).extract_model([self.input], list(outputs))
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise OcularshardsError(f"ONNX Runtime cannot load {self._path}: {error}") from None
        if gpu is not None and _CUDA not in session.get_providers():
            raise OcularshardsError(
                "ONNX Runtime could not start on the GPU. Mend its CUDA set-up, or pass --device cpu."
            )
        session.disable_fallback()
        return session
