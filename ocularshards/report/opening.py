"""What a report opens with: the result in a sentence, and what was evaluated."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from ocularshards import __version__
from ocularshards.base.records import by_dotted_key
from ocularshards.errors import without_secrets
from ocularshards.evaluation.candidates import Candidate
from ocularshards.evaluation.results import (
    FEWEST_SUBJECTS,
    Findings,
    Identification,
    Result,
    grouped,
    listing,
    paired_interval,
    ranked,
    ranked_searches,
)
from ocularshards.models.card import METRICS, MODEL, RUN, Card, is_onnx, pretraining_of
from ocularshards.options import DEFAULT_RECIPE
from ocularshards.report.formats import Table, brackets
from ocularshards.shards.format import SYNTHETIC
from ocularshards.shards.shardset import ShardSet

_TITLE = "What was evaluated"
_FILES = {
    "descriptors": "descriptors",
    "ONNX": "an ONNX model",
    "eye band": "a face model on the eye band",
    "pretrained features": "a pretrained network",
}


def data_name(shards: ShardSet) -> str:
    return f"synthetic {shards.manifest.dataset}" if shards.manifest.synthetic else shards.manifest.dataset


def summary(findings: Findings, protocol: str, shards: ShardSet) -> list[str]:
    if findings.identifications:
        result, size = _searches(ranked_searches(findings.identifications))
    else:
        result, size = _pairs(findings.results)
    tested = f"Tested on {shards.name} ({data_name(shards)}) under the protocol {protocol}, with {size}."
    return [result, f"{tested} Evaluated by ocularshards {__version__}."]


def _rate(value: float, interval: Sequence[float] | None) -> str:
    return f"{value:.2f}%" + (f" {brackets(interval)}" if interval else "")


def _pairs(results: Sequence[Result]) -> tuple[str, str]:
    """Return the result, and the size of the test."""
    ranking = ranked(results)
    best, *others = (each for each in ranking if each.subset == ranking[0].subset)
    eer = _rate(best.rates["eer"], best.interval("eer"))
    where = "" if all(each.subset == "all" for each in results) else f" on “{best.subset}”"
    if others:
        result = f"The best of {1 + len(others)} models{where} is {best.model}, with an EER of {eer} by cosine."
    else:
        result = f"The EER of {best.model}{where} is {eer} by cosine."
    intervals = [interval for each in others if (interval := paired_interval(each, best))]
    if intervals and best.subjects >= FEWEST_SUBJECTS:
        beaten = sum(low > 0 for low, _ in intervals)
        if len(others) == 1:
            result += f" It is {'' if beaten else 'not '}clearly better than {others[0].model}."
        elif beaten:
            result += f" It is clearly better than {beaten} of the other {len(others)}."
        else:
            result += " It is not clearly better than any of the others."
    size = f"{best.subjects:,} subjects, {best.counts[0]:,} genuine and {best.counts[1]:,} impostor pairs"
    return result, size + (" a fold" if best.fold == "mean" else "")


def _searches(ranking: Sequence[Identification]) -> tuple[str, str]:
    best = ranking[0]
    rate = _rate(best.rates["rank1"], best.intervals.get("rank1"))
    if len(ranking) > 1:
        result = f"The best of {len(ranking)} models is {best.model}, with a rank-1 rate of {rate} by cosine."
    else:
        result = f"The rank-1 rate of {best.model} is {rate} by cosine."
    size = (
        "{mated_probes:,} probes of enrolled people and {nonmated_probes:,} of others, against {gallery_faces:,} faces "
        "of {gallery_identities:,} identities"
    )
    return result, size.format(**best.counts)


def origins_table(origins: Mapping[str, Origin], places: Mapping[str, int]) -> Table:
    names = sorted(origins, key=places.__getitem__)
    files = grouped((name for name in names if origins[name].kind in _FILES), lambda name: origins[name].kind)
    known = {name: origins[name] for name in names if origins[name].kind not in _FILES}
    if not known:
        rows = [[", ".join(own), _FILES[origins[own[0]].kind]] for own in files]
        caption = "Such files do not record the network, its training or its data."
        return Table(_TITLE, ["model", "given as"], rows, 1, caption, is_text=True)
    table = _comparison(known) if len(known) > 1 else _description(*known.popitem())
    said = [f"Given as {_FILES[origins[own[0]].kind]}, with no record of training: {listing(own)}." for own in files]
    caption = ""
    if any(origin.kind == "model" for origin in origins.values()):
        caption = "A model's recipe, changes and version are known only where its run.json is beside it."
    return replace(table, lead=" ".join([table.lead, *said]).strip(), caption=caption)


def _description(name: str, origin: Origin) -> Table:
    rows = [[heading, value] for heading, value in _facts(origin, []).items() if value]
    return Table(_TITLE, ["model", name], rows, is_text=True)


def _comparison(origins: Mapping[str, Origin]) -> Table:
    """Return a table of how the models differ. What all of them share is said once."""
    first, *others = origins.values()
    shared = [change for change in first.changes if all(change in other.changes for other in others)]
    facts = {name: _facts(origin, shared) for name, origin in origins.items()}
    common = _facts(first, []) | {"changes": " ".join(shared)}
    # A table needs a column, even where the models are alike in all that is known.
    headings = [heading for heading in common if len({own[heading] for own in facts.values()}) > 1] or ["network"]
    said = [f"{key} {value}" for key, value in common.items() if value and (key == "changes" or key not in headings)]
    rows = [[name, *(own[heading] or "-" for heading in headings)] for name, own in facts.items()]
    lead = f"Shared by these: {'; '.join(said)}." if said else ""
    return Table(_TITLE, ["model", *headings], rows, lead=lead, is_text=True)


def _facts(origin: Origin, shared_changes: Sequence[str]) -> dict[str, str]:
    return {
        "network": origin.network,
        "recipe": origin.recipe,
        "changes": " ".join(change for change in origin.changes if change not in shared_changes),
        "steps": origin.steps,
        "data": origin.data,
        "version": origin.version,
    }


# The options of `train` that change a key of the recipe, beside --set.
_KEY_OPTIONS = {"epochs": "epochs", "head": "head.kind"}
# Those that change a run otherwise.
_OTHER_OPTIONS = ("batch_size", "seed", "fold", "max_identities", "max_faces", "min_faces", "exclude", "teacher")


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a model comes from. What is not known is empty."""

    kind: Literal["run", "model", "ONNX", "descriptors", "eye band", "pretrained features"]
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
        """Return the recipe's values by their dotted keys."""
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
            origins[each.name] = Origin(each.baseline or "descriptors")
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
    """Read run.json, or return None where that is absent, damaged, or of another model. The report then says less."""
    if candidate.card is None or candidate.path.name != MODEL:
        return None
    try:
        run = msgspec.json.decode(candidate.path.with_name(RUN).read_bytes(), type=_Run)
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
    """Return the keys that options changed, and those that an edit of the recipe's file changed between these runs."""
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
        lines = (folder / METRICS).read_bytes().splitlines()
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
    """Return a value of run.json as text, without the secrets of any URL. All that is shown passes through here."""
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={_text(each)}" for key, each in value.items()) + "}"
    return without_secrets(value) if isinstance(value, str) else json.dumps(value).removesuffix(".0")
