"""An ONNX file in a model's place: one that `export` wrote, or a face model in insightface's convention."""

from pathlib import Path

import msgspec
import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from ocularshards.errors import OcularshardsError, one_line
from ocularshards.files import sha256
from ocularshards.machine import usable_cores
from ocularshards.models.heads import HeadSpec
from ocularshards.models.model import Card, Model
from ocularshards.options import ALIGNED_SIZE
from ocularshards.shards.manifest import Geometry

_CUDA = "CUDAExecutionProvider"


class OnnxModel(Model):
    """It runs on ONNX Runtime. Its card knows how crops are cut and any fold, but not whom it was trained on."""

    def __init__(self, path: Path, device: torch.device):
        nn.Module.__init__(self)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
        on_gpu = device.type == "cuda" and _CUDA in onnxruntime.get_available_providers()
        self._path = path
        try:
            self._session = onnxruntime.InferenceSession(path, options, [_CUDA] * on_gpu + ["CPUExecutionProvider"])
            metadata = self._session.get_modelmeta().custom_metadata_map
            self._is_ours = "geometry" in metadata
            geometry = msgspec.json.decode(metadata["geometry"], type=Geometry) if self._is_ours else None
            asymmetry = msgspec.json.decode(metadata.get("asymmetry", "[]"), type=list[float])
            fold = msgspec.json.decode(metadata.get("fold", "null"), type=int | None)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise OcularshardsError(f"ONNX Runtime cannot load {path} ({one_line(error)}).") from None
        self._input = self._session.get_inputs()[0]
        geometry = geometry or self._face_geometry()
        self.card = Card("onnx", HeadSpec(), geometry, "", [], asymmetry, {}, fold, sha256(path)[:16], 0)

    def forward(self, crops: Tensor) -> Tensor:
        inputs = crops.cpu().numpy()
        if not self._is_ours:
            inputs = np.ascontiguousarray((inputs.transpose(0, 3, 1, 2).astype(np.float32) - 127.5) / 127.5)
        # Many face models were exported for one image at a time.
        parts = np.split(inputs, len(inputs)) if self._input.shape[0] == 1 else [inputs]
        try:
            outputs = [self._session.run(None, {self._input.name: part})[0].reshape(len(part), -1) for part in parts]
        except Exception as error:
            raise OcularshardsError(f"{self._path} fails on these crops ({one_line(error)}).") from None
        return torch.from_numpy(np.concatenate(outputs))

    def folded(self) -> Model:
        return self

    def _face_geometry(self) -> Geometry:
        shape, outputs = self._input.shape, self._session.get_outputs()
        sides = {side if isinstance(side, int) else ALIGNED_SIZE for side in shape[2:]}
        takes_images = self._input.type == "tensor(float)" and len(shape) == 4 and shape[1] == 3 and len(sides) == 1
        gives_vectors = len(outputs) == 1 and all(side == 1 for side in outputs[0].shape[2:])
        if not takes_images or not gives_vectors or len(self._session.get_inputs()) > 1:
            raise OcularshardsError(
                f"{self._path} is neither an export of ocularshards nor a face model that takes float32 images, "
                f"N × 3 × 112 × 112, to one vector each. It takes {shape}, and has {len(outputs)} output(s)."
            )
        size = sides.pop()
        return Geometry("aligned", size, size)
