"""Any of timm's networks, without its classifier."""

import difflib
import re
from functools import partial
from typing import Any

import timm
from torch import nn

from ocularshards.errors import OcularshardsError
from ocularshards.models.backbones.spec import BackboneSpec, InputStatistics
from ocularshards.models.card import TIMM

_OURS_TO_SET = ("pretrained", "num_classes", "img_size", "in_chans", "features_only")


def timm_spec(name: str) -> BackboneSpec:
    """Describe an architecture in timm's registry, named with or without a tag of weights: resnet18.a1_in1k."""
    architecture, _, tag = name.partition(".")
    # The name may come from a model file, which must not make timm fetch or open a configuration of its choosing.
    if not timm.is_model(architecture):
        raise OcularshardsError(f"timm has no network {architecture!r}. {advice_on(name)}")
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
        covered=_covered,
    )


def advice_on(name: str) -> str:
    """Return a sentence that names timm's networks nearest to `name`, which may be that of a repository."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[a-z]+|\d+", text.lower()))

    name = name.rpartition("/")[2]
    with_weights = sorted(timm.list_pretrained(), key=lambda each: (len(each.partition(".")[0]), len(each)))
    similar = [each for each in with_weights if words(name) <= words(each)][:1]
    similar = similar or difflib.get_close_matches(name, timm.list_models())
    options = " or ".join(f"--net {TIMM}{each}" for each in similar)
    return f"The nearest of timm's is {options}" if similar else "timm.list_models() gives the names of timm's."


def _covered(network: nn.Module, side: int) -> int:
    """Return how many rows the first convolution reaches. One that cuts patches drops what is left over."""
    first = next((each for each in network.modules() if isinstance(each, nn.Conv2d)), None)
    if first is None or isinstance(first.padding, str):
        return side
    if any(getattr(each, "dynamic_img_pad", False) for each in network.modules()):
        return side
    padding = first.padding[0]
    return min(side, side + padding - (side + 2 * padding - first.kernel_size[0]) % first.stride[0])


def _create(name: str, has_fixed_size: bool, size: int, **arguments: Any) -> nn.Module:
    if has_fixed_size:
        arguments["img_size"] = size
    return timm.create_model(name, num_classes=0, **arguments)
