"""A backbone with its head: how it is built from its card, stored, loaded, and started from an earlier one."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from ocularshards.base.files import StrPath, publish
from ocularshards.base.progress import log
from ocularshards.base.records import record_from
from ocularshards.errors import OcularshardsError, one_line
from ocularshards.models.backbones import backbone_spec, make_backbone
from ocularshards.models.backbones.graph import Adaptation, face_backbone
from ocularshards.models.card import CARD_KEY, Card, check_trust, is_onnx, model_path, read_card
from ocularshards.models.heads import make_head
from ocularshards.shards.shardset import MEAN, STD

_USUAL_SIZES = (112, 128, 224, 96, 160, 256, 64, 299, 384)


class Model(nn.Module):
    """A backbone and its head. A call takes uint8 RGB crops, N × size × size × 3, to their descriptors."""

    # For a model that has had a teacher: give what that would for the whole face, in place of its own descriptor.
    as_faces = False

    def __init__(self, card: Card):
        super().__init__()
        self.card = card
        self.backbone, self.features = _sized_backbone(card)
        self.head = make_head(card.head, self.features, len(card.identities))
        if card.teacher_length:
            self.to_teacher = nn.Sequential(
                nn.BatchNorm1d(self.features), nn.Linear(self.features, card.teacher_length)
            )
        self.train().to(memory_format=torch.channels_last)

    def forward(self, crops: Tensor) -> Tensor:
        features: Tensor = self.backbone((crops.permute(0, 3, 1, 2).float() - MEAN) / STD)
        if self.as_faces:
            projected: Tensor = self.to_teacher(features)
            return projected
        describe = getattr(self.head, "describe", None)
        return describe(features) if describe else features

    def folded(self) -> Model:
        """Return a copy for evaluation, in which a built-in network has its batch norms inside its convolutions."""
        if not backbone_spec(self.card.net).traceable:
            return self
        model = copy.deepcopy(self).eval()
        model.backbone = fuse(model.backbone, inplace=True)
        return model.to(memory_format=torch.channels_last)


def _sized_backbone(card: Card) -> tuple[nn.Module, int]:
    """Return the backbone for the card's size of crop, and how many features it gives."""

    def attempt(side: int) -> tuple[nn.Module, int]:
        if card.face_model:
            adaptation = record_from(Adaptation, card.net_arguments, "net.")
            backbone = face_backbone(card.face_model, card.geometry, adaptation)
        else:
            backbone = make_backbone(card.net, side, card.net_arguments)
        with torch.no_grad():
            features = backbone.eval()(torch.zeros(1, 3, side, side))
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise OcularshardsError(f"{card.net} must take images to one vector each, as a tensor of N × D.")
        return backbone, features.shape[1]

    try:
        return attempt(card.geometry.size)
    except OcularshardsError:
        raise
    except Exception as error:  # A user's network raises any kind.
        given = "".join(f" with net.{key}={value!r}" for key, value in (card.net_arguments or {}).items())
        failure = f"{card.net}{given} fails on crops of {card.geometry.size} px ({one_line(error)})."
    native_size = backbone_spec(card.net).native_size
    other_sizes = (112, native_size) if native_size else _USUAL_SIZES
    for side in other_sizes:
        with suppress(Exception):
            attempt(side)
            advice = f"It takes {side} px: build the set with --size {side}."
            break
    else:
        advice = "No usual size works either, so see to its code and its arguments."
    raise OcularshardsError(f"{failure} {advice}")


def save_model(path: Path, card: Card, state: Mapping[str, Tensor]) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in state.items()}
    publish(path, safetensors.torch.save(tensors, {CARD_KEY: msgspec.json.encode(card).decode()}))


def read_weights(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path)


def load_model(run: StrPath, device: torch.device | str = "cpu", *, trust_code: bool = False) -> Model:
    """Load a model for evaluation. Calling it takes uint8 RGB crops, N × size × size × 3, to their descriptors.

    Args:
        run: A run's folder, or a model file.
        device: Where to put it.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """
    path = model_path(run)
    if is_onnx(path):
        raise OcularshardsError(f"{path} is an ONNX file, and no PyTorch model. `Matcher` runs it.")
    card = read_card(path)
    check_trust(card, path, trust_code=trust_code)
    model = Model(card)
    try:
        model.load_state_dict(read_weights(path))
    except RuntimeError as error:
        raise OcularshardsError(f"The weights in {path} do not fit {model.card.net}: {error}") from None
    return model.to(device).eval()


def start_from(model: Model, path: Path, before: Card) -> None:
    """Take the backbone, and the head too where it is of the same kind and already knows every identity.

    The earlier model is not built, so no code that its file names is run.
    """
    weights, now = read_weights(path), model.card

    def load(part: str, choose: Callable[[str, Tensor], Tensor]) -> None:
        state = {name.removeprefix(f"{part}."): value for name, value in weights.items() if name.startswith(f"{part}.")}
        try:
            model.get_submodule(part).load_state_dict({name: choose(name, value) for name, value in state.items()})
        except RuntimeError as error:
            raise OcularshardsError(f"The weights in {path} do not fit this run's {part}: {error}") from None

    load("backbone", lambda _, value: value)
    if now.teacher_length and now.teacher_length == before.teacher_length:
        load("to_teacher", lambda _, value: value)
    places = {identity: place for place, identity in enumerate(before.classes)}
    if now.head.is_factory:
        # Only in the built-in heads do we know which tensors have a row for each identity.
        shapes = {f"head.{name}": tensor.shape for name, tensor in model.head.state_dict().items()}
        stored = {name: tensor.shape for name, tensor in weights.items() if name.startswith("head.")}
        fits = now.classes == before.classes and shapes == stored
    else:
        fits = now.head.embedding == before.head.embedding and all(each in places for each in now.classes)
    keeps_head = fits and now.head.kind == before.head.kind
    if keeps_head:
        rows = [places[identity] for identity in now.classes]
        load("head", lambda name, value: value[rows] if name.startswith("classes.") else value)
    log.info("The head is %s.", "kept: the identities are the same" if keeps_head else "new")
