"""Any of timm's networks, without its classifier."""

import difflib
from functools import partial
from typing import Any

import timm
from torch import nn

from ocularshards.errors import OcularshardsError
from ocularshards.models.backbones.spec import BackboneSpec, InputStatistics

_OURS_TO_SET = ("pretrained", "num_classes", "img_size", "in_chans", "features_only")


def timm_spec(name: str) -> BackboneSpec:
    """`name` is an architecture in timm's registry, with or without the tag of some weights: resnet18.a1_in1k."""
    architecture, _, tag = name.partition(".")
    # The name may come from a model file, which must not make timm fetch or open a configuration of its choosing.
    if not timm.is_model(architecture):
        similar = difflib.get_close_matches(architecture, timm.list_models())
        advice = f"Is it {' or '.join(similar)}?" if similar else "timm.list_models() gives the names."
        raise OcularshardsError(f"timm has no network {architecture!r}. {advice}")
    try:
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        known = ", ".join(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise OcularshardsError(f"timm has no weights {tag!r} for {architecture}. It has {known}.") from None
    create = partial(_create, name, config.fixed_input_size)

    def build(size: int, **arguments: Any) -> nn.Module:
        for key, value in arguments.items():
            # Text could name a file or a URL for timm to load.
            if key in _OURS_TO_SET or not isinstance(value, int | float):
                raise OcularshardsError(f"net.{key} cannot be set. timm's networks take numbers, and true or false.")
        return create(size, pretrained=False, **arguments)

    def load_pretrained(network: nn.Module, size: int) -> None:
        # timm resamples the position embeddings for this size.
        weights = create(size, pretrained=True).state_dict()
        try:
            network.load_state_dict(weights)
        except RuntimeError:
            raise OcularshardsError(
                f"The weights of {name} do not fit the network that the recipe's [net] keys make. Use --init scratch."
            ) from None

    return BackboneSpec(
        build,
        load_pretrained if config.has_weights else None,
        InputStatistics(config.mean, config.std),
        native_size=config.input_size[-1],
        needs_even_size=config.fixed_input_size,
    )


def _create(name: str, has_fixed_size: bool, size: int, **arguments: Any) -> nn.Module:
    if has_fixed_size:
        arguments["img_size"] = size
    return timm.create_model(name, num_classes=0, **arguments)
