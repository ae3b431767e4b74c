"""Recipes: how to train, as validated TOML."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath
from ocularshards.loading.augmentation import Augmentation
from ocularshards.models.heads import HeadSpec
from ocularshards.progress import log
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


def read_recipe(name: StrPath, head: str | None = None) -> Recipe:
    """With `head` in place of the recipe's kind of head, if it is given."""
    built_in = {path.stem: path for path in BUILT_IN.glob("*.toml")}
    path = built_in.get(str(name).lower(), Path(name))
    if not path.is_file():
        raise OcularshardsError(
            f"The recipe must be one of {', '.join(sorted(built_in))}, or a TOML file, not {str(name)!r}."
        )
    try:
        written = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        recipe = msgspec.convert(written, Recipe)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OcularshardsError(f"{path} is not a valid recipe: {error}.") from None
    if not any(value != {} for value in written.values()):
        raise OcularshardsError(f"{path} is empty. Start from a copy of {BUILT_IN / 'paper.toml'}.")
    if head is not None:
        try:
            recipe = replace(recipe, head=msgspec.convert(written.get("head", {}) | {"kind": head}, HeadSpec))
        except msgspec.ValidationError:
            raise OcularshardsError(
                f"--head must be softmax, arcface, cosface or module:factory, not {head!r}."
            ) from None
    if unused := _unused_keys(recipe, written):
        kinds = f"the head {recipe.head.kind} and a {recipe.schedule.kind} schedule"
        problem = f"{', '.join(unused)} would have no effect with {kinds}"
        if path not in built_in.values():
            raise OcularshardsError(f"{path}: {problem}. Remove what is not used.")
        log.warning("--head replaces the whole head of the recipe %s: %s.", path.stem, problem)
    return recipe


def _unused_keys(recipe: Recipe, written: dict[str, Any]) -> list[str]:
    unused = []
    if not recipe.head.has_margin:
        unused += [f"head.{key}" for key in written.get("head", {}) if key != "kind"]
        unused += ["margin_warmup_epochs"] if recipe.margin_warmup_epochs else []
    if recipe.schedule.kind != "plateau" and "patience" in written["schedule"]:
        unused.append("schedule.patience")
    return unused
