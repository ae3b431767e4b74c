"""Frozen records that are stored as JSON, each with a format version."""

from collections.abc import Mapping
from typing import Any

import msgspec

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
    """A phrase for each field, however deep, in which two records differ."""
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
