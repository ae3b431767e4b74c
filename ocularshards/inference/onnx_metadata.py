"""What an exported ONNX file says of itself: a JSON value under each key of its metadata."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from ocularshards.errors import OcularshardsError
from ocularshards.inference.thresholds import Thresholds
from ocularshards.shards.manifest import Geometry


class Metadata(msgspec.Struct, frozen=True):
    """An export of version 0.1.0 has only the first, and an outside model has none."""

    geometry: Geometry | None = None
    # These three are the card's.
    asymmetry: list[float] = []
    fold: int | None = None
    teacher_length: int | None = None
    # Whether it, or a model before it, has learned from a face model. Version 0.2.0 says only the length above.
    taught: bool | None = None
    # The fingerprint of the model that was exported.
    model: str | None = None
    thresholds: Thresholds | None = None

    def as_texts(self) -> dict[str, str]:
        return {key: msgspec.json.encode(value).decode() for key, value in msgspec.structs.asdict(self).items()}


def read_metadata(texts: Mapping[str, str], path: Path) -> Metadata:
    if "geometry" not in texts:
        return Metadata()
    try:
        values = {key: msgspec.json.decode(texts[key]) for key in Metadata.__struct_fields__ if key in texts}
        return msgspec.convert(values, Metadata)
    except msgspec.DecodeError as error:
        raise OcularshardsError(f"The metadata of {path} is damaged, or is from a later version: {error}.") from None
