"""A recipe says how to train: its keys, how it is read from TOML, and the rates and margins that follow from it.

The comment above each key, here and in the records that these hold, is its text in docs/recipes.md.
"""

import math
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from ocularshards.base.files import StrPath
from ocularshards.base.progress import log
from ocularshards.base.records import Record, record_from
from ocularshards.errors import OcularshardsError
from ocularshards.loading.augmentation import Augmentation
from ocularshards.models.backbones.spec import checked_arguments, import_factory, refusal_of
from ocularshards.models.card import HeadSpec
from ocularshards.models.heads import HEADS, has_margin
from ocularshards.options import DEFAULT_RECIPE, TrainOptions
from ocularshards.training.objectives import OBJECTIVES, ObjectiveSpec, TeacherSpec

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
_WORDS = {"true": True, "false": False, "none": None}
Epochs = Annotated[float, Meta(ge=0, le=10_000)]


class OptimizerSpec(Record, frozen=True):
    # The optimizer.
    kind: Literal["sgd", "adamw"] = "sgd"
    # SGD's momentum, or AdamW's first beta.
    momentum: Annotated[float, Meta(gt=0, lt=1)] = 0.9
    # The optimizer's weight decay.
    weight_decay: Annotated[float, Meta(ge=0, le=10)] = 1e-4
    # Whether biases and the norms' weights decay too.
    decay_all: bool = True


class ScheduleSpec(Record, frozen=True):
    # The learning rates, at the recipe's batch size.
    rates: Annotated[tuple[Annotated[float, Meta(gt=0, le=1e30)], ...], Meta(min_length=1)] = (
        0.01,
        0.005,
        0.001,
        0.0001,
    )
    # A plateau schedule steps through the rates. A cosine one falls from its one rate to 0.
    kind: Literal["plateau", "cosine"] = "plateau"
    # For a plateau: the validations without a better loss before the next rate is taken.
    patience: Annotated[int, Meta(ge=1)] = 2
    # The rate grows from 0 over this many epochs.
    warmup_epochs: Epochs = 0.0

    def __post_init__(self) -> None:
        if self.kind == "cosine" and len(self.rates) > 1:
            raise OcularshardsError("A cosine schedule takes one rate, as in schedule.rates = [0.1].")


class Recipe(Record, frozen=True):
    # The batch that the rates are meant for.
    batch_size: Annotated[int, Meta(ge=2, le=65536)] = 128
    # On a large set the batch is doubled until an epoch has at most this many steps. The rates stay.
    max_steps_per_epoch: Annotated[int, Meta(ge=1)] | None = None
    # The most epochs.
    epochs: Annotated[int, Meta(ge=1)] = 100
    # The share of each identity's faces that is held out. Their loss chooses the model that is kept.
    validation: Annotated[float, Meta(ge=0, le=0.5)] = 0.02
    # A head's margin grows from 0 over this many epochs.
    margin_warmup_epochs: Epochs = 0.0
    # The label smoothing of the cross-entropy.
    label_smoothing: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    # The default of --min-faces on the data set named ms1m.
    ms1m_min_faces: Annotated[int, Meta(ge=1)] = 1
    optimizer: OptimizerSpec = OptimizerSpec()
    schedule: ScheduleSpec = ScheduleSpec()
    # Keyword arguments for the backbone.
    net: dict[str, Any] = msgspec.field(default_factory=dict)
    head: HeadSpec = HeadSpec()
    objective: ObjectiveSpec = ObjectiveSpec()
    teacher: TeacherSpec = TeacherSpec()
    augmentation: Augmentation = Augmentation()

    def __post_init__(self) -> None:
        if self.schedule.kind == "plateau" and not self.validation:
            raise OcularshardsError("A plateau schedule needs a validation share above 0.")

    def min_faces(self, dataset: str) -> int:
        return self.ms1m_min_faces if dataset == "ms1m" else 1


@dataclass(frozen=True, slots=True)
class RecipeSource:
    """A recipe, and the values that replace some of its dotted keys."""

    # A TOML file, or what a run that has begun has stored.
    base: Path | Recipe
    overrides: dict[str, Any]
    # A run that goes on is not stopped for keys that have had no effect on it.
    is_new: bool = True

    @classmethod
    def of(cls, options: TrainOptions, begun: Recipe | None = None, default: str = DEFAULT_RECIPE) -> RecipeSource:
        """Take the recipe that the options name, or else the one that the run has `begun` with, or the default."""
        overrides = dict(map(parse_setting, options.set))
        for option, key, value in (("--epochs", "epochs", options.epochs), ("--head", "head.kind", options.head)):
            if value is not None and overrides.setdefault(key, value) != value:
                raise OcularshardsError(f"{option} {value} and --set {key}={overrides[key]} disagree. Give one.")
        base = begun if begun and options.recipe is None else _recipe_path(options.recipe or default)
        return cls(base, overrides, begun is None)

    def read(self) -> Recipe:
        tables = _read_toml(self.base) if isinstance(self.base, Path) else _as_tables(self.base)
        try:
            for key, value in self.overrides.items():
                _set_key(tables, key, value)
            unused = _gather_arguments(tables, "head", HEADS) | _gather_arguments(tables, "objective", OBJECTIVES)
            recipe = record_from(Recipe, tables)
        except OcularshardsError as error:
            changed = ", as the options change it," if self.overrides else ""
            raise OcularshardsError(f"The recipe {self._name}{changed} is not valid. {error}") from None
        if not has_margin(recipe.head) and not recipe.head.is_factory:
            keys = [key for key in tables.get("head", {}) if key != "kind"]
            unused |= {f"head.{key}": f"the head {recipe.head.kind} takes no such argument" for key in keys}
        if recipe.schedule.kind != "plateau" and "patience" in tables["schedule"]:
            unused["schedule.patience"] = f"the schedule is {recipe.schedule.kind}"
        if isinstance(self.base, Path):
            self.report_unused(unused)
        return recipe

    def report_unused(self, reasons: Mapping[str, str]) -> None:
        """Refuse keys without effect where the user wrote them, and warn of a built-in recipe's own."""
        for key, reason in reasons.items():
            is_users = key in self.overrides or self.base not in BUILT_IN.values()
            if is_users and self.is_new:
                raise OcularshardsError(f"In the recipe {self._name}, {key} would have no effect: {reason}.")
            log.warning("In the recipe %s, %s has no effect: %s.", self._name, key, reason)

    @property
    def _name(self) -> str:
        if isinstance(self.base, Recipe):
            return "of this run"
        return self.base.stem if self.base in BUILT_IN.values() else str(self.base)


def read_recipe(name: StrPath) -> Recipe:
    """Read a built-in recipe or a TOML file, as it is."""
    return RecipeSource(_recipe_path(name), {}).read()


def parse_setting(setting: str) -> tuple[str, Any]:
    """Split KEY=VALUE, with a TOML value. Shells take the quotes off, so what is no such value is text."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not text or not all(key.split(".")):
        raise OcularshardsError(f"--set takes KEY=VALUE, as in optimizer.weight_decay=0.05, not {setting!r}.")
    with suppress(tomllib.TOMLDecodeError):
        # TOML has no numbers like .05.
        parsed = tomllib.loads("value = " + re.sub(r"(^|[\[,] *)(-?)\.(?=\d)", r"\1\g<2>0.", text))
        if len(parsed) == 1:
            return key, parsed["value"]
    return key, _WORDS.get(text.lower(), text)


def _recipe_path(name: StrPath) -> Path:
    path = BUILT_IN.get(str(name).lower(), Path(name))
    if not path.is_file():
        raise OcularshardsError(f"The recipe must be one of {', '.join(BUILT_IN)}, or a TOML file, not {str(name)!r}.")
    return path


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise OcularshardsError(f"{path} is not a valid recipe: {error}.") from None
    if all(value == {} for value in tables.values()):
        raise OcularshardsError(f"{path} is empty. Start from a copy of {BUILT_IN[DEFAULT_RECIPE]}.")
    return tables


def _as_tables(recipe: Recipe) -> dict[str, Any]:
    """Return the tables of a TOML file that would give this recipe."""
    tables: dict[str, Any] = msgspec.to_builtins(recipe)
    for part in ("head", "objective"):
        if (arguments := tables[part].pop("arguments")) is not None:
            tables[part] = {"kind": tables[part]["kind"], **arguments}
    return tables


def _set_key(tables: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        tables = tables.setdefault(parent, {})
        if not isinstance(tables, dict):
            raise OcularshardsError(f"There is no key {key}: {parent} is no table.")
    tables[last] = value


def _gather_arguments(tables: dict[str, Any], part: str, registry: Mapping[str, Callable[..., Any]]) -> dict[str, str]:
    """Move the keys of a table to `arguments`, where they are a factory's.

    Returns those that it does not take, each with the reason.
    """
    table = tables.get(part)
    if not isinstance(table, dict) or not table:
        return {}
    if "arguments" in table:
        raise OcularshardsError(f"There is no key {part}.arguments. Write each as a key of [{part}].")
    kind = str(table.get("kind", HeadSpec().kind if part == "head" else ObjectiveSpec().kind))
    if ":" in kind:
        factory = import_factory(kind)
    elif kind.lower() in registry:
        table["kind"] = kind = kind.lower()
        if part == "head":  # The built-in heads share the keys of `HeadSpec`.
            return {}
        factory = registry[kind]
    else:
        raise OcularshardsError(f"{part}.kind must be {', '.join(registry)} or module:factory, not {kind!r}.")
    # The first two parameters are the numbers of features and of classes.
    refusals = {key: refusal_of(factory, key, 2) for key in table if key != "kind"}
    taken = {key: table[key] for key, refusal in refusals.items() if refusal is None}
    tables[part] = {
        "kind": kind,
        "arguments": checked_arguments(factory, taken, f"{part}.") if taken or ":" in kind else None,
    }
    return {f"{part}.{key}": f"the {part} {kind} {refusal}" for key, refusal in refusals.items() if refusal}


class Position(Record, frozen=True):
    """All that a run knows besides its tensors."""

    step: int = 0
    # The last epoch whose end has been dealt with: validated, and its model kept if it was the best.
    closed_epochs: int = 0
    best_loss: float | None = None
    stalls: int = 0
    rate_index: int = 0


@dataclass(frozen=True, slots=True)
class Schedule:
    recipe: Recipe
    batch_size: int
    steps_per_epoch: int
    # Whether the batch was made smaller than the default to fit a GPU. One that the user chose keeps the recipe's rate.
    shrunk: bool = False

    @property
    def last_step(self) -> int:
        return self.recipe.epochs * self.steps_per_epoch

    @property
    def rate_factor(self) -> float:
        """The factor by which the rates follow the batch: in proportion for SGD, and by the root for AdamW."""
        growth = max(0.0 if self.shrunk else 1.0, self.batch_size / self.recipe.batch_size)
        return growth if self.recipe.optimizer.kind == "sgd" else math.sqrt(growth)

    def rate(self, step: int, rate_index: int) -> float:
        """Return a step's rate. A batch larger than the recipe's gets a larger one, warmed up for at least an epoch."""
        spec = self.recipe.schedule
        rate = spec.rates[rate_index] * self.rate_factor
        warmup_epochs = max(spec.warmup_epochs, 1) if self.rate_factor > 1 else spec.warmup_epochs
        warmup = warmup_epochs * self.steps_per_epoch
        if step + 1 < warmup:
            return rate * (step + 1) / warmup
        if spec.kind == "cosine":
            return rate * (1 + math.cos(math.pi * max(0, step - warmup) / max(1, self.last_step - warmup))) / 2
        return rate

    def margin_strength(self, step: int) -> float:
        return min(1.0, (step + 1) / max(1, self.recipe.margin_warmup_epochs * self.steps_per_epoch))

    def validated(self, position: Position, loss: float) -> Position:
        if position.best_loss is None or loss < position.best_loss:
            return replace(position, best_loss=loss, stalls=0)
        if self.recipe.schedule.kind == "plateau" and position.stalls + 1 >= self.recipe.schedule.patience:
            return replace(position, stalls=0, rate_index=position.rate_index + 1)
        return replace(position, stalls=position.stalls + 1)

    def finished(self, position: Position) -> bool:
        return position.closed_epochs >= self.recipe.epochs or position.rate_index >= len(self.recipe.schedule.rates)
