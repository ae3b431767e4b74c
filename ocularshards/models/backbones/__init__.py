"""The registry of backbones: modules that take images to one vector of features each."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ocularshards.errors import OcularshardsError, needs
from ocularshards.models.backbones import face, paper
from ocularshards.models.backbones.spec import BackboneSpec, call_factory, checked_arguments, import_factory, refusal_of
from ocularshards.models.card import FACE_MODEL, TIMM, is_factory

# By the name that --net takes.
BACKBONES = {
    "squeezenet": BackboneSpec(
        paper.squeezenet, paper.load_squeezenet, fused_pass="squeezenet", traceable=True, short_step=True
    ),
    "mobilenetv2": BackboneSpec(paper.mobilenetv2, paper.load_mobilenetv2, fused_pass="mobilenetv2", traceable=True),
    "resnet50": BackboneSpec(paper.resnet50, paper.load_resnet50, fused_pass="resnet50", traceable=True),
    "mobilefacenet": BackboneSpec(face.mobilefacenet, traceable=True),
    "iresnet18": BackboneSpec(partial(face.iresnet, (2, 2, 2, 2)), traceable=True),
    "iresnet34": BackboneSpec(partial(face.iresnet, (3, 4, 6, 3)), traceable=True),
    "iresnet50": BackboneSpec(partial(face.iresnet, (3, 4, 14, 3)), traceable=True),
    "iresnet100": BackboneSpec(partial(face.iresnet, (3, 13, 30, 3)), traceable=True),
}
FUSED = [name for name, spec in BACKBONES.items() if spec.fused_pass]


def backbone_spec(name: str) -> BackboneSpec:
    """Look up a built-in name, timm:NAME or module:factory. No factory is imported before it builds."""
    if name in BACKBONES:
        return BACKBONES[name]
    if name == FACE_MODEL:
        return BackboneSpec(_without_layers, traceable=True)
    if is_factory(name):
        return BackboneSpec(lambda size, **arguments: call_factory(name, **arguments))
    with needs("eval"):
        from ocularshards.models.backbones.timm_models import advice_on, timm_spec
    if name.startswith(TIMM):
        return timm_spec(name.removeprefix(TIMM))
    if Path(name).exists():
        advice = "That is a path. To start from a run, name it with --init."
    elif "/" in name:
        advice = f"Repositories of the Hugging Face Hub are not loaded by their names. {advice_on(name)}"
    else:
        advice = advice_on(name)
    raise OcularshardsError(
        f"The network must be one of {', '.join(BACKBONES)}, timm:NAME or module:factory, not {name!r}. {advice}"
    )


def _without_layers(size: int) -> nn.Module:
    raise OcularshardsError(f"The network {FACE_MODEL} comes from a face model's file. Name that with --init.")


def make_backbone(name: str, size: int = 113, arguments: Mapping[str, Any] | None = None) -> nn.Module:
    """Build an untrained backbone.

    Args:
        name: As --net takes it.
        size: The side of a crop.
        arguments: The recipe's [net] table. With None, a factory is called without arguments, as format 1 has it.
    """
    spec = backbone_spec(name)
    if arguments is None:
        return spec.make(size, {})
    builder = import_factory(name) if is_factory(name) else spec.build
    for key in arguments:
        if refusal := refusal_of(builder, key, 0 if is_factory(name) else 1):
            raise OcularshardsError(f"net.{key} would have no effect: {name} {refusal}.")
    arguments = checked_arguments(builder, arguments, "net.")
    if is_factory(name) and "input_size" in inspect.signature(builder).parameters:
        arguments["input_size"] = size
    return spec.make(size, arguments)
