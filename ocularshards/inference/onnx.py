"""Descriptors from an ONNX file: one that `export` wrote, or a face model in insightface's convention."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ocularshards.base.progress import log
from ocularshards.base.threads import usable_cores
from ocularshards.cropping.jpeg import Pixels
from ocularshards.errors import OcularshardsError, quoting
from ocularshards.hardware.onnx import GPU_ADVICE, open_session, usable_gpus
from ocularshards.hardware.onnx_files import (
    CENTRED,
    UNCHANGED,
    Normalisation,
    batches,
    cached,
    image_input,
    normalisation_left,
)
from ocularshards.inference.describer import Describer, check_tells_apart, spread, unlike_pictures
from ocularshards.inference.descriptors import Floats
from ocularshards.inference.thresholds import Thresholds
from ocularshards.models.card import Card, fingerprint
from ocularshards.options import ALIGNED_SIZE, Device
from ocularshards.shards.format import Geometry

# A mean cosine distance between unlike pictures. MobileFaceNet gives 0.2, and 0.01 where it is normalised twice.
_DOUBTFUL = 0.05
_DESCRIPTOR_NAME = re.compile("embed|descr", re.IGNORECASE)


class Form(NamedTuple):
    """How a file is run as a model."""

    normalisation: Normalisation
    output: str
    # The only number of crops that it takes, or 0.
    batch: int


class OnnxDescriber(Describer):
    """An ONNX file's model. Its card knows how crops are cut and any fold, but not whom it was trained on."""

    def __init__(self, path: Path, device: Device):
        on_gpu, idle = usable_gpus(device)
        if idle:
            log.warning("There is a GPU. To use it for %s, %s", path.name, GPU_ADVICE)
        self._path, self._session = path, open_session(path, 0 if on_gpu else None)
        self._refusal = f"{path} is neither an export of ocularshards nor a face model"
        self.input = image_input(self._session, self._refusal)
        metadata = read_metadata(self._session.get_modelmeta().custom_metadata_map, path)
        self._is_ours = metadata.geometry is not None
        family = metadata.model or fingerprint(path)
        # An export of version 0.1.0 does not say which model it is.
        self.fingerprint = metadata.model if self._is_ours else family
        self.thresholds = metadata.thresholds
        self.card = Card.blank(
            "onnx",
            metadata.geometry or self._face_geometry(),
            asymmetry=metadata.asymmetry,
            fold=metadata.fold,
            family=family,
            teacher_length=metadata.teacher_length,
            earlier_teacher=bool(metadata.teacher_length) if metadata.taught is None else metadata.taught,
        )
        # The exports of one model share its fingerprint, and a checksum would slow every start.
        status = path.stat()
        key = f"{family} {status.st_ino} {status.st_size} {status.st_ctime_ns}" if metadata.model else family
        self.form = cached(key, Form, self._examine)
        if not self._is_ours and self.form.normalisation != CENTRED:
            # Version 0.2.0 centred every model's pixels, so its descriptors of this one are others.
            self.fingerprint = f"{family} uncentred"
        # A core that takes whole crops keeps them in its own cache, and waits for no other between the layers.
        self.threads, self.batch = (min(4, 1 + usable_cores()), 128) if on_gpu else (usable_cores(), 2)
        self.batch += -self.batch % (self.form.batch or 1)

    def forward(self, crops: Pixels) -> Floats:
        return self._describe(crops, self.form)

    def _describe(self, crops: Pixels, form: Form) -> Floats:
        parts = []
        for batch, count in batches(crops, form.batch or len(crops)):
            (output,) = self._run(batch, form.normalisation, [form.output])
            parts.append(output.reshape(len(batch), -1)[:count])
        return np.concatenate(parts, dtype=np.float32)

    def _run(self, crops: Pixels, normalisation: Normalisation, outputs: list[str]) -> list[NDArray[Any]]:
        with quoting(f"{self._path} fails on these crops"):
            return list(self._session.run(outputs, {self.input.name: self.input.tensor(crops, normalisation)}))

    def _face_geometry(self) -> Geometry:
        height, width = self.input.height or ALIGNED_SIZE, self.input.width or ALIGNED_SIZE
        if height != width:
            raise OcularshardsError(f"{self._refusal} for square crops: it takes {width} × {height} px.")
        return Geometry("aligned", height, height)

    def _examine(self) -> Form:
        """Find out how the model is run by showing it unlike pictures, and refuse it if it cannot tell them apart."""
        pictures = unlike_pictures(self.card.geometry.size)
        normalisation = UNCHANGED if self._is_ours else normalisation_left(self._path, self.input) or CENTRED
        form = Form(normalisation, self._descriptor_output(pictures, normalisation), self.input.batch or 1)
        descriptors = self._describe(pictures, form)
        if not self._is_ours and spread(descriptors) < _DOUBTFUL:
            # Optimisers fold a graph's normalisation into its first layer, where only its effect shows.
            unchanged = form._replace(normalisation=UNCHANGED)
            if spread(others := self._describe(pictures, unchanged)) > max(5 * spread(descriptors), _DOUBTFUL):
                form, descriptors = unchanged, others
        check_tells_apart(descriptors, self._path)
        if self.input.batch:
            return form
        # A graph may declare any number of crops, and yet have one built in.
        try:
            together = self._describe(pictures, form._replace(batch=0))
        except OcularshardsError, ValueError:
            return form
        alike = together.shape == descriptors.shape and abs(together - descriptors).max() < abs(descriptors).max() / 20
        return form._replace(batch=0) if alike else form

    def _descriptor_output(self, pictures: Pixels, normalisation: Normalisation) -> str:
        """Return the name of the output that is the descriptor. Others may be its norm, a feature map, or logits."""
        batch, _ = next(batches(pictures, self.input.batch or 1))
        names: list[str] = [output.name for output in self._session.get_outputs()]
        outputs = dict(zip(names, self._run(batch, normalisation, names), strict=True))
        lengths = {name: np.size(output) // len(batch) for name, output in outputs.items()}
        vectors = [name for name in names if lengths[name] > 1 and lengths[name] in np.shape(outputs[name])]
        if not vectors:
            shapes = ", ".join(str(list(np.shape(output))) for output in outputs.values())
            raise OcularshardsError(f"{self._refusal}: it gives {shapes}, and no vector for each picture.")
        return max(vectors, key=lambda name: (bool(_DESCRIPTOR_NAME.search(name)), lengths[name] in (128, 256, 512)))


class Metadata(msgspec.Struct, frozen=True):
    """What an export says of itself. One of version 0.1.0 has only the first field, and an outside model has none."""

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
