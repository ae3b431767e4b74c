"""Descriptors from a PyTorch model."""

import threading
from pathlib import Path
from typing import Self

import torch

from ocularshards.base.threads import usable_cores
from ocularshards.cropping.jpeg import Pixels
from ocularshards.hardware.cpu import keep_freed_memory
from ocularshards.hardware.torch import choose_device
from ocularshards.inference.describer import Describer
from ocularshards.inference.descriptors import Floats
from ocularshards.models.card import fingerprint
from ocularshards.models.model import Model, load_model
from ocularshards.options import Device

# cuDNN's flags are the process's own.
_one_at_a_time = threading.Lock()


class TorchDescriber(Describer):
    """Of a model in evaluation mode that is on `device`."""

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
