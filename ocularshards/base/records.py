"""Frozen records that are stored as JSON, and the check of what users give against type annotations.

Limits are written as `Annotated[int, Meta(ge=1)]`. msgspec checks them, and this module words the refusal.
"""

import difflib
import os
from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, get_args, get_type_hints

import msgspec
from msgspec import inspect

from ocularshards.errors import OcularshardsError


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of all that is stored as JSON."""


class _Versioned(msgspec.Struct):
    format_version: int


def encode(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def decode[T](text: bytes | str, kind: type[T], newest: int, where: object) -> T:
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > newest:
            raise OcularshardsError(
                f"{where} has format version {version}, and this ocularshards reads up to {newest}. Upgrade it."
            )
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OcularshardsError(f"{where} is damaged, or was not written by ocularshards: {error}.") from None


def changed_fields(before: object, now: object) -> list[str]:
    """Return a phrase for each field, however deep, in which two records differ."""
    old, new = (by_dotted_key(msgspec.to_builtins(record)) for record in (before, now))
    return [
        f"{key} was {_short(old.get(key))} and is now {_short(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]


def _short(value: object) -> str:
    return f"a list of {len(value):,}" if isinstance(value, list | tuple) and len(value) > 8 else str(value)


def by_dotted_key(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= by_dotted_key(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type that `annotation` names. A refusal calls it `name`."""
    if isinstance(value, os.PathLike) and Path in get_args(annotation):
        return value
    if isinstance(value, list | tuple):
        value = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in value]
    # NumPy's numbers, which cannot be stored as JSON.
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    try:
        return msgspec.convert(value, _without_path(annotation))
    except msgspec.ValidationError:
        raise OcularshardsError(f"{name} must be {_describe(type_of(annotation))}, not {value!r}.") from None


def check_fields(record: Any, name_of: Callable[[str], str] = str) -> dict[str, Any]:
    """Return the checked value of each field of a record that Python code has made."""
    fields = annotations_of(type(record))
    return {name: checked(name_of(name), getattr(record, name), annotation) for name, annotation in fields.items()}


def record_from[T](kind: type[T], table: Any, prefix: str = "") -> T:
    """Make a record from nested tables, such as TOML's. Refusals name the dotted key."""
    if not isinstance(table, Mapping):
        raise OcularshardsError(f"{prefix.rstrip('.')} must be a table of keys, not {table!r}.")
    fields, values = annotations_of(kind), {}
    for key, value in table.items():
        if key not in fields:
            raise OcularshardsError(f"There is no key {prefix}{key}. {_advice(key, kind, prefix)}")
        if isinstance(type_of(fields[key]), inspect.StructType):
            values[key] = record_from(fields[key], value, f"{prefix}{key}.")
        else:
            values[key] = checked(prefix + key, value, fields[key])
    return kind(**values)


def annotations_of(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {name: annotation for name, annotation in hints.items() if not name.startswith("_")}


def type_of(annotation: Any) -> inspect.Type:
    """Return what msgspec makes of an annotation, apart from its allowing None or a path."""
    found = inspect.type_info(_without_path(annotation))
    if isinstance(found, inspect.UnionType):
        parts = [part for part in found.types if not isinstance(part, inspect.NoneType)]
        # An option that may be repeated also takes one value.
        return max(parts, key=lambda part: isinstance(part, inspect.VarTupleType))
    return found


def _without_path(annotation: Any) -> Any:
    parts = get_args(annotation)
    return reduce(or_, [part for part in parts if part is not Path]) if Path in parts else annotation


def _dotted_keys(kind: type, prefix: str) -> list[str]:
    keys = []
    for name, annotation in annotations_of(kind).items():
        nested = isinstance(type_of(annotation), inspect.StructType)
        keys += _dotted_keys(annotation, f"{prefix}{name}.") if nested else [prefix + name]
    return keys


def _advice(key: str, kind: type, prefix: str) -> str:
    by_last_part = {dotted.rpartition(".")[2]: dotted for dotted in reversed(_dotted_keys(kind, prefix))}
    if similar := difflib.get_close_matches(key.lower(), by_last_part, 1, 0.7):
        return f"Is it {by_last_part[similar[0]]}?"
    return f"The keys are {', '.join(prefix + name for name in annotations_of(kind))}."


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata(extra_json_schema={"description": description}):
            return str(description)
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case inspect.IntType():
            return f"a whole number{_limits(kind)}"
        case inspect.FloatType():
            return f"a number{_limits(kind)}"
        case inspect.BoolType():
            return "true or false"
        case inspect.VarTupleType():
            return f"a list in brackets, each item {_describe(kind.item_type)}"
        case inspect.DictType():
            return "a table of keys"
    return "text"


def _limits(kind: inspect.IntType | inspect.FloatType) -> str:
    if kind.ge is not None and kind.le is not None:
        return f" between {kind.ge} and {kind.le}"
    bounds = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
    limits = " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)
    return f", {limits}" if limits else ""
