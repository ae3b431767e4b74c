"""Recipes: how to train, as validated TOML."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath
from ocularshards.loading.augmentation import Augmentation
from ocularshards.models.heads import HeadSpec
from ocularshards.records import Record

BUILT_IN = Path(__file__).with_name("recipes")
Epochs = Annotated[float, Meta(ge=0, le=10_000)]


class OptimizerSpec(Record, frozen=True):
    kind: Literal["sgd", "adamw"] = "sgd"
    momentum: Annotated[float, Meta(gt=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Meta(ge=0, le=10)] = 1e-4
    # Whether biases and the norms' weights decay too.
    decay_all: bool = True


class ScheduleSpec(Record, frozen=True):
    """A plateau schedule steps through `rates`. A cosine one falls from the first of them to 0."""

    rates: Annotated[tuple[Annotated[float, Meta(gt=0, le=1e30)], ...], Meta(min_length=1)] = (
        0.01,
        0.005,
        0.001,
        0.0001,
    )
    kind: Literal["plateau", "cosine"] = "plateau"
    patience: Annotated[int, Meta(ge=1)] = 2
    warmup_epochs: Epochs = 0.0

    def __post_init__(self) -> None:
        if self.kind == "cosine" and len(self.rates) > 1:
            raise ValueError("a cosine schedule takes one rate, as in rates = [0.1]")


class Recipe(Record, frozen=True):
    # The batch that the rates are meant for.
    batch_size: Annotated[int, Meta(ge=2, le=65536)] = 128
    # On a large set that batch doubles, at the same rates, until an epoch has no more steps than this.
    max_steps_per_epoch: Annotated[int, Meta(ge=1)] | None = None
    epochs: Annotated[int, Meta(ge=1)] = 100
    validation: Annotated[float, Meta(ge=0, le=0.5)] = 0.02
    margin_warmup_epochs: Epochs = 0.0
    label_smoothing: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    ms1m_min_faces: Annotated[int, Meta(ge=1)] = 1
    optimizer: OptimizerSpec = OptimizerSpec()
    schedule: ScheduleSpec = ScheduleSpec()
    head: HeadSpec = HeadSpec()
    augmentation: Augmentation = Augmentation()

    def __post_init__(self) -> None:
        if self.schedule.kind == "plateau" and not self.validation:
            raise ValueError("a plateau schedule needs a validation share above 0")


def read_recipe(name: StrPath) -> Recipe:
    built_in = {path.stem: path for path in BUILT_IN.glob("*.toml")}
    path = built_in.get(str(name).lower(), Path(name))
    if not path.is_file():
        raise OcularshardsError(
            f"The recipe must be one of {', '.join(sorted(built_in))}, or a TOML file, not {str(name)!r}."
        )
    try:
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=Recipe)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OcularshardsError(f"{path} is not a valid recipe: {error}.") from None
