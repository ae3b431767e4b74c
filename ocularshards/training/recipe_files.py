"""Reading a recipe from TOML, with the changes that the command line makes."""

import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ocularshards.constraints import record_from
from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath
from ocularshards.models.card import HeadSpec
from ocularshards.models.factories import checked_arguments, import_factory, refusal_of
from ocularshards.models.heads import HEADS, has_margin
from ocularshards.options import TrainOptions
from ocularshards.progress import log
from ocularshards.training.objectives import OBJECTIVES, ObjectiveSpec
from ocularshards.training.recipe import Recipe

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True, slots=True)
class RecipeSource:
    """A recipe's file, and the values that replace some of its dotted keys."""

    path: Path
    overrides: dict[str, Any]
    # A run that goes on is not stopped for keys that have had no effect on it.
    is_new: bool = True

    @classmethod
    def of(cls, options: TrainOptions, *, is_new: bool = True) -> RecipeSource:
        overrides = dict(map(parse_setting, options.set))
        for option, key, value in (("--epochs", "epochs", options.epochs), ("--head", "head.kind", options.head)):
            if value is not None and overrides.setdefault(key, value) != value:
                raise OcularshardsError(f"{option} {value} and --set {key}={overrides[key]} disagree. Give one.")
        return cls(_recipe_path(options.recipe), overrides, is_new)

    def read(self) -> Recipe:
        tables = _read_toml(self.path)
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
        self.report_unused(unused)
        return recipe

    def report_unused(self, reasons: Mapping[str, str]) -> None:
        """Keys without effect are an error where the user wrote them. A built-in recipe's own get a warning."""
        for key, reason in reasons.items():
            is_users = key in self.overrides or self.path not in BUILT_IN.values()
            if is_users and self.is_new:
                raise OcularshardsError(f"In the recipe {self._name}, {key} would have no effect: {reason}.")
            log.warning("In the recipe %s, %s has no effect: %s.", self._name, key, reason)

    @property
    def _name(self) -> str:
        return self.path.stem if self.path in BUILT_IN.values() else str(self.path)


def read_recipe(name: StrPath) -> Recipe:
    """A built-in recipe or a TOML file, as it is."""
    return RecipeSource(_recipe_path(name), {}).read()


def parse_setting(setting: str) -> tuple[str, Any]:
    """KEY=VALUE, with a TOML value. Shells take the quotes off, so what is no such value is text."""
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
        raise OcularshardsError(f"{path} is empty. Start from a copy of {BUILT_IN['paper']}.")
    return tables


def _set_key(tables: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        tables = tables.setdefault(parent, {})
        if not isinstance(tables, dict):
            raise OcularshardsError(f"There is no key {key}: {parent} is no table.")
    tables[last] = value


def _gather_arguments(tables: dict[str, Any], part: str, registry: Mapping[str, Callable[..., Any]]) -> dict[str, str]:
    """Where the keys of a table are a factory's arguments, move them to `arguments`.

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
