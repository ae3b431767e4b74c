"""How each model came about, as far as its files say: a run's say the most, and a file of descriptors nothing."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from ocularshards.errors import without_secrets
from ocularshards.evaluation.candidates import Candidate
from ocularshards.models.card import Card, pretraining_of
from ocularshards.models.files import MODEL, is_onnx
from ocularshards.options import DEFAULT_RECIPE
from ocularshards.records import by_dotted_key
from ocularshards.shards.manifest import SYNTHETIC

# The options of `train` that change a key of the recipe, beside --set.
_KEY_OPTIONS = {"epochs": "epochs", "head": "head.kind"}
# Those that change a run otherwise.
_OTHER_OPTIONS = ("batch_size", "seed", "fold", "max_identities", "max_faces", "min_faces", "exclude", "teacher")


@dataclass(frozen=True, slots=True)
class Origin:
    """What is not known is empty."""

    kind: Literal["run", "model", "ONNX", "descriptors"]
    network: str = ""
    recipe: str = ""
    # Keys of the recipe and other options of `train`, as KEY=VALUE.
    changes: tuple[str, ...] = ()
    steps: str = ""
    data: str = ""
    # Of the ocularshards that trained it.
    version: str = ""
    # The rows of metrics.jsonl.
    history: list[dict[str, float]] = field(default_factory=list)


class _Setup(msgspec.Struct):
    net: str
    init: str
    seed: int
    recipe: dict[str, Any]


class _Start(msgspec.Struct):
    versions: dict[str, str | None]
    options: dict[str, Any]


class _Run(msgspec.Struct):
    """What is read of run.json."""

    setup: _Setup
    starts: list[_Start]

    @property
    def options(self) -> dict[str, Any]:
        return self.starts[-1].options

    @property
    def recipe_name(self) -> str:
        """Return the last name that a start was given: one without a name keeps the run's recipe."""
        names = [start.options.get("recipe") for start in reversed(self.starts)]
        return _text(next(filter(None, names), DEFAULT_RECIPE))

    def values(self) -> dict[str, Any]:
        """By dotted key."""
        # A factory's `arguments` are keys of the table above them, as in the recipe's file.
        stored = by_dotted_key(self.setup.recipe).items()
        values = {key.replace(".arguments.", "."): value for key, value in stored if not key.endswith(".arguments")}
        has_teacher = bool(self.options.get("teacher"))
        return {key: value for key, value in values.items() if has_teacher or not key.startswith("teacher.")}

    def keys_given(self) -> list[str]:
        """List the recipe's keys that the options of any start have set."""
        keys = []
        for start in self.starts:
            keys += [key for option, key in _KEY_OPTIONS.items() if start.options.get(option) is not None]
            keys += [str(setting).partition("=")[0].strip() for setting in _as_list(start.options.get("set"))]
        return keys


def read_origins(candidates: Sequence[Candidate]) -> dict[str, Origin]:
    runs = {each.name: run for each in candidates if (run := _read_run(each))}
    origins = {}
    for each in candidates:
        if each.card is None:
            origins[each.name] = Origin("descriptors")
        elif is_onnx(each.path):
            origins[each.name] = Origin("ONNX")
        elif each.name in runs:
            origins[each.name] = _of_run(each.path.parent, each.card, runs[each.name], list(runs.values()))
        else:
            origins[each.name] = Origin(
                "model", _network(each.card), steps=f"{each.card.step:,}", data=_people(each.card)
            )
    return origins


def _read_run(candidate: Candidate) -> _Run | None:
    """None where run.json is absent, damaged, or of another model. The report then says less."""
    if candidate.card is None or candidate.path.name != MODEL:
        return None
    try:
        run = msgspec.json.decode(candidate.path.with_name("run.json").read_bytes(), type=_Run)
    except OSError, ValueError, msgspec.DecodeError:
        return None
    is_its_own = (run.setup.net, run.setup.seed) == (candidate.card.net, candidate.card.seed)
    return run if run.starts and is_its_own else None


def _of_run(folder: Path, card: Card, run: _Run, all_runs: Sequence[_Run]) -> Origin:
    options, history = run.options, _read_history(folder)
    last_step = round(history[-1]["step"]) if history else 0
    data = f"{' + '.join(map(_text, _as_list(options.get('data'))))} ({_people(card)})"
    if unlabelled := _as_list(options.get("unlabelled")):
        data += f", and unlabelled {' + '.join(map(_text, unlabelled))}"
    init = pretraining_of(card.net) if run.setup.init == "imagenet" else options.get("init")
    return Origin(
        kind="run",
        network=_network(card) + (f", from {_text(init)}" if init else ""),
        recipe=run.recipe_name if card.step else "",
        changes=_changes(run, all_runs) if card.step else (),
        steps=f"{card.step:,}" + (f" of {last_step:,}" if last_step > card.step else ""),
        data=data if card.step else _people(card),
        version=", ".join(dict.fromkeys(start.versions.get("ocularshards") or "?" for start in run.starts)),
        history=history,
    )


def _changes(run: _Run, all_runs: Sequence[_Run]) -> tuple[str, ...]:
    """The keys that options changed, and those that an edit of the recipe's file changed between these runs."""
    values, keys = run.values(), run.keys_given()
    for other in all_runs:
        if other.recipe_name == run.recipe_name:
            others, given = other.values(), other.keys_given()
            keys += [key for key, value in values.items() if key not in given and others.get(key, value) != value]
    changes = [f"{key}={_text(values[key])}" for key in dict.fromkeys(keys) if key in values]
    options = [name for name in _OTHER_OPTIONS if run.options.get(name)]
    return (*changes, *(f"{name}={' + '.join(map(_text, _as_list(run.options[name])))}" for name in options))


def _read_history(folder: Path) -> list[dict[str, float]]:
    try:
        lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    except OSError:
        return []
    rows = []
    for line in lines:
        # A run that is going on, or was killed, may have half a line.
        with suppress(ValueError, msgspec.DecodeError):
            rows.append(msgspec.json.decode(line, type=dict[str, float]))
    return [row for row in rows if "step" in row and "epoch" in row]


def _network(card: Card) -> str:
    return f"{card.net} with {card.head.kind}" if card.step else card.net


def _people(card: Card) -> str:
    if not card.step:
        return "nothing in this run"
    names = dict.fromkeys(people for people, _ in card.classes)
    names_shown = (
        "synthetic " + name.removeprefix(SYNTHETIC) if name.startswith(SYNTHETIC) else name for name in names
    )
    return f"{len(card.identities):,} identities of {' + '.join(names_shown)}"


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    """Every value of run.json that is shown passes through here, and loses any secrets of a URL."""
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={_text(each)}" for key, each in value.items()) + "}"
    return without_secrets(value) if isinstance(value, str) else json.dumps(value).removesuffix(".0")
