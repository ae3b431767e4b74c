"""The weights that training starts from: ImageNet's, or an earlier model's."""

import re
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
import torchvision
from torch import Tensor

from ocularshards.errors import OcularshardsError, needs
from ocularshards.locks import locked
from ocularshards.models.model import Model
from ocularshards.models.storage import read_card, read_weights
from ocularshards.progress import log

_ON_THE_HUB = {"mobilenetv2": "timm/mobilenetv2_100.ra_in1k", "resnet50": "timm/resnet50.tv_in1k"}
# The block of torchvision's MobileNetV2 that each of timm's stages begins at.
_STAGES = (1, 2, 4, 7, 11, 14, 17)
_ENDS = {"conv_stem": "0.0", "bn1": "0.1", "conv_head": "18.0", "bn2": "18.1"}
_FIRST_BLOCK = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
_OTHER_BLOCKS = {"conv_pw": "0.0", "bn1": "0.1", "conv_dw": "1.0", "bn2": "1.1", "conv_pwl": "2", "bn3": "3"}


def imagenet_weights(net: str) -> dict[str, Tensor]:
    """Downloaded once into the usual caches, and named as in our backbones."""
    if net != "squeezenet" and net not in _ON_THE_HUB:
        raise OcularshardsError(f"There are no ImageNet weights for {net}. Have your factory load its own.")
    with needs("train"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    try:
        if net == "squeezenet":
            return _squeezenet()
        cached = try_to_load_from_cache(_ON_THE_HUB[net], "model.safetensors")
        path = cached if isinstance(cached, str) else hf_hub_download(_ON_THE_HUB[net], "model.safetensors")
    except Exception as error:  # Each HTTP client has errors of its own.
        raise OcularshardsError(
            f"Cannot download the ImageNet weights of {net} ({type(error).__name__}). On a machine with a network and "
            f"the same home folder, run `ocularshards prefetch --net {net}`; or use --init scratch."
        ) from None
    weights = safetensors.torch.load_file(path)
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith(("fc.", "classifier."))}
    return weights if net == "resnet50" else {_from_timm(name): tensor for name, tensor in weights.items()}


def _squeezenet() -> dict[str, Tensor]:
    """The convolutions' weights. Their biases go, because the new batch norms would cancel them."""
    with locked(Path(torch.hub.get_dir(), "squeezenet.lock")):
        stock = torchvision.models.SqueezeNet1_1_Weights.IMAGENET1K_V1.get_state_dict(progress=False, weights_only=True)
    return {
        name.removesuffix("weight") + "0.weight": tensor for name, tensor in stock.items() if name.endswith("weight")
    }


def _from_timm(name: str) -> str:
    if block := re.fullmatch(r"blocks\.(\d)\.(\d)\.(\w+)\.(\w+)", name):
        stage = int(block[1])
        layer = (_OTHER_BLOCKS if stage else _FIRST_BLOCK)[block[3]]
        return f"features.{_STAGES[stage] + int(block[2])}.conv.{layer}.{block[4]}"
    layer, _, tensor = name.partition(".")
    return f"features.{_ENDS[layer]}.{tensor}"


def start_from_imagenet(model: Model) -> None:
    fresh = model.backbone.state_dict() if model.card.net == "squeezenet" else {}
    model.backbone.load_state_dict(fresh | imagenet_weights(model.card.net))


def start_from(model: Model, path: Path) -> None:
    """Take the backbone, and the head too where it is of the same kind and already knows every identity.

    The earlier model is not built, so no code that its file names is run.
    """
    weights, now, before = read_weights(path), model.card, read_card(path)

    def load(part: str, choose: Callable[[str, Tensor], Tensor]) -> None:
        state = {name.removeprefix(f"{part}."): value for name, value in weights.items() if name.startswith(f"{part}.")}
        try:
            model.get_submodule(part).load_state_dict({name: choose(name, value) for name, value in state.items()})
        except RuntimeError as error:
            raise OcularshardsError(f"The weights in {path} do not fit this run's {part}: {error}") from None

    load("backbone", lambda _, value: value)
    places = {identity: place for place, identity in enumerate(before.identities)}
    alike = (now.head.kind, now.head.embedding, now.people) == (before.head.kind, before.head.embedding, before.people)
    # Only in the built-in heads do we know which tensors have a row for each identity.
    known = now.identities == before.identities if ":" in now.head.kind else {*now.identities} <= places.keys()
    if alike and known:
        rows = [places[identity] for identity in now.identities]
        load("head", lambda name, value: value[rows] if name.startswith("classes.") else value)
    log.info("The head is %s.", "kept: the identities are the same" if alike and known else "new")
