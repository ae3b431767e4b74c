"""Models as safetensors files, with their card in the metadata."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath, publish
from ocularshards.models.model import FORMAT_VERSION, Card, Model
from ocularshards.records import decode

MODEL = "model.safetensors"
_KEY = "ocularshards"


def model_path(run: StrPath) -> Path:
    """The model file of a run, or `run` itself where that is one."""
    path = Path(run)
    if path.is_dir():
        if not (path / MODEL).is_file():
            raise OcularshardsError(f"{path} is not a run: it has no {MODEL}. `ocularshards train` makes one.")
        return path / MODEL
    if not path.is_file():
        raise OcularshardsError(f"There is no run or model at {path}.")
    return path


def save_model(path: Path, card: Card, state: Mapping[str, Tensor]) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in state.items()}
    publish(path, safetensors.torch.save(tensors, {_KEY: msgspec.json.encode(card).decode()}))


def read_card(run: StrPath) -> Card:
    path = model_path(run)
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
    except safetensors.SafetensorError as error:
        raise OcularshardsError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    if text is None:
        raise OcularshardsError(f"{path} was not written by ocularshards: its metadata names no network.")
    return decode(text, Card, FORMAT_VERSION, path)


def load_model(run: StrPath, device: torch.device | str = "cpu") -> Model:
    """The model of a run or file, in evaluation mode."""
    model, path = Model(read_card(run)), model_path(run)
    try:
        model.load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError as error:
        raise OcularshardsError(f"The weights in {path} do not fit {model.card.net}: {error}") from None
    return model.to(device).eval()
