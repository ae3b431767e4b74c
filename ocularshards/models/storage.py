"""Models as safetensors files, with their card in the metadata."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ocularshards.errors import OcularshardsError, needs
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


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def save_model(path: Path, card: Card, state: Mapping[str, Tensor]) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in state.items()}
    publish(path, safetensors.torch.save(tensors, {_KEY: msgspec.json.encode(card).decode()}))


def read_card(run: StrPath) -> Card:
    path = model_path(run)
    if is_onnx(path):
        return load_model(path).card
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
    except safetensors.SafetensorError as error:
        raise OcularshardsError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    if text is None:
        raise OcularshardsError(f"{path} was not written by ocularshards: its metadata names no network.")
    return decode(text, Card, FORMAT_VERSION, path)


def check_trust(card: Card, path: Path, *, trust_code: bool) -> None:
    if card.factories and not trust_code:
        raise OcularshardsError(
            f"Loading {path} would import and run {' and '.join(card.factories)}. If you trust that code, pass "
            "--trust-code, or trust_code=True in Python."
        )


def read_weights(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path)


def load_model(run: StrPath, device: torch.device | str = "cpu", *, trust_code: bool = False) -> Model:
    """A model in evaluation mode. Calling it takes uint8 RGB crops, N × size × size × 3, to their descriptors.

    Args:
        run: A run's folder, a model file, or an ONNX file.
        device: Where to put it.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """
    path = model_path(run)
    if is_onnx(path):
        with needs("export"):
            from ocularshards.models.onnx_model import OnnxModel
        return OnnxModel(path, torch.device(device))
    card = read_card(path)
    check_trust(card, path, trust_code=trust_code)
    model = Model(card)
    try:
        model.load_state_dict(read_weights(path))
    except RuntimeError as error:
        raise OcularshardsError(f"The weights in {path} do not fit {model.card.net}: {error}") from None
    return model.to(device).eval()
