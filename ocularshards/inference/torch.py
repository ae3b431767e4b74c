"""Descriptors from a PyTorch model: a run's, or a pretrained network as it is."""

import threading
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import torch
from msgspec.structs import replace

from ocularshards.base.threads import usable_cores
from ocularshards.cropping.jpeg import Pixels
from ocularshards.errors import OcularshardsError
from ocularshards.hardware.cpu import keep_freed_memory
from ocularshards.hardware.torch import choose_device
from ocularshards.inference.describer import Describer
from ocularshards.inference.descriptors import Floats
from ocularshards.models.backbones import backbone_spec
from ocularshards.models.backbones.spec import BackboneSpec
from ocularshards.models.card import Card, fingerprint
from ocularshards.models.model import Model, load_model
from ocularshards.options import Device
from ocularshards.shards.format import Geometry

# cuDNN's flags are the process's own.
_one_at_a_time = threading.Lock()


class TorchDescriber(Describer):
    """A PyTorch model that is in evaluation mode, and on `device`."""

    def __init__(self, model: Model, device: torch.device):
        self.card, self._device = model.card, device
        if device.type == "cuda":
            self._model, self.threads, self.batch = model, min(8, 1 + usable_cores()), 256
        else:
            keep_freed_memory()
            # Small batches stay in the cache.
            self._model, self.threads, self.batch = model.folded(), 1, 4 * max(2, torch.get_num_threads())

    @classmethod
    def load(cls, path: Path, device: Device, *, trust_code: bool, as_faces: bool) -> Self:
        chosen = choose_device(device)
        model = load_model(path, chosen, trust_code=trust_code)
        model.as_faces = as_faces
        describer = cls(model, chosen)
        describer.fingerprint = fingerprint(path) + (" as faces" if as_faces else "")
        return describer

    def forward(self, crops: Pixels) -> Floats:
        with _one_at_a_time, torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            descriptors: Floats = self._model(torch.from_numpy(crops).to(self._device)).float().cpu().numpy()
        return descriptors


class PretrainedFeatures(TorchDescriber):
    """The features of one of timm's networks, for crops that are scaled to the size that it was trained at."""

    def __init__(self, net: str, geometry: Geometry, device: Device):
        spec, chosen = pretrained_spec(net), choose_device(device)
        self._side = spec.native_size or geometry.size
        model = Model(Card.blank(net, replace(geometry, size=self._side), identities=[""]))
        spec.start_pretrained(model.backbone, net, self._side)
        super().__init__(model.to(chosen).eval(), chosen)
        self.name, self.card = net, replace(model.card, geometry=geometry)

    def forward(self, crops: Pixels) -> Floats:
        size = self._side, self._side
        return super().forward(np.stack([cv2.resize(each, size, interpolation=cv2.INTER_CUBIC) for each in crops]))


def pretrained_spec(net: str) -> BackboneSpec:
    spec = backbone_spec(net)
    if spec.load_pretrained is None:
        raise OcularshardsError(f"timm has no pretrained weights for {net}.")
    return spec
