"""From the JPEGs of crops to their descriptors, whichever library runs the model."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import length_hint
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from ocularshards.base.files import StrPath
from ocularshards.base.threads import map_ahead
from ocularshards.cropping.jpeg import Pixels
from ocularshards.cropping.spoiling import Spoiling, spoilt
from ocularshards.errors import OcularshardsError, needs
from ocularshards.inference.descriptors import Floats, check_descriptors
from ocularshards.inference.provenance import Provenance
from ocularshards.inference.thresholds import Thresholds
from ocularshards.models.card import Card, is_onnx, model_path, read_card
from ocularshards.options import Device
from ocularshards.shards.format import decode_crop

if TYPE_CHECKING:
    from ocularshards.shards.shardset import ShardSet

# Below this mean cosine distance, unlike pictures have one descriptor.
_ONE_DESCRIPTOR = 1e-4


class Describer(ABC):
    """A model that describes crops, in float32 on any device: χ² on rounded values is another number."""

    card: Card
    # What the user called the model.
    name = "The model"
    # Names the weights. A model and its exports share it, so their descriptors may be matched.
    fingerprint: str | None = None
    # Those that the file itself carries.
    thresholds: Thresholds | None = None
    # Each of so many threads decodes a batch of so many crops, and has the model describe it.
    threads: int
    batch: int

    @property
    def provenance(self) -> Provenance:
        return Provenance.of(self.name, self.card.geometry, self.fingerprint)

    @abstractmethod
    def forward(self, crops: Pixels) -> Floats:
        """Describe RGB crops, N × size × size × 3. Several threads may call it at once."""

    def describe(
        self, jpegs: Iterable[bytes], *, mirrored: bool = False, spoiling: Spoiling | None = None
    ) -> Iterator[Floats]:
        """Yield the descriptors in batches, in the order given."""
        geometry = self.card.geometry

        def work(part: Sequence[bytes]) -> Floats:
            crops = [decode_crop(jpeg, geometry.size)[:, :: -1 if mirrored else 1] for jpeg in part]
            if spoiling:
                spacing = geometry.eye_spacing if geometry.crop == "eyes" else None
                crops = [spoilt(crop, spoiling, spacing) for crop in crops]
            return check_descriptors(self.forward(np.stack(crops)), self.name)

        # A few crops are spread over the threads too.
        batch = min(self.batch, math.ceil(length_hint(jpegs) / self.threads) or self.batch)
        remaining = iter(jpegs)
        parts = iter(lambda: list(islice(remaining, batch)), [])
        return map_ahead(work, parts, self.threads)

    def scan(
        self, shards: ShardSet, rows: NDArray[np.integer], *, mirrored: bool = False, spoiling: Spoiling | None = None
    ) -> Iterator[tuple[list[int], Floats]]:
        """Yield some places in `rows` and the descriptors of those crops, in the order of the set's storage."""
        places: deque[int] = deque()

        def jpegs() -> Iterator[bytes]:
            for part, stored in shards.scan(rows):
                places.extend(part.tolist())
                yield from stored

        for batch in self.describe(jpegs(), mirrored=mirrored, spoiling=spoiling):
            yield [places.popleft() for _ in batch], batch

    def describe_rows(
        self,
        shards: ShardSet,
        rows: NDArray[np.integer],
        advance: Callable[[int], None] = lambda count: None,
        *,
        mirrored: bool = False,
        spoiling: Spoiling | None = None,
    ) -> Floats:
        found = None
        for places, batch in self.scan(shards, rows, mirrored=mirrored, spoiling=spoiling):
            if found is None:
                found = np.empty((len(rows), batch.shape[1]), np.float32)
            found[places] = batch
            advance(len(batch))
        assert found is not None
        return found


def unlike_pictures(size: int) -> Pixels:
    """Return six pictures of coloured blobs, from coarse to fine."""
    rng = np.random.default_rng(0)
    blobs = [rng.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (1, 2, 3, 5, 8, 20)]
    return np.stack([cv2.resize(each, (size, size), interpolation=cv2.INTER_CUBIC) for each in blobs], dtype=np.uint8)


def spread(descriptors: Floats) -> float:
    """Return the mean cosine distance between descriptors, or 0 if any has no direction."""
    values = descriptors.astype(np.float64)
    with np.errstate(all="ignore"):
        values /= np.linalg.norm(values, axis=1, keepdims=True)
        return float(np.nan_to_num(1 - (values @ values.T)[np.triu_indices(len(values), 1)].mean()))


def check_tells_apart(descriptors: Floats, name: object) -> None:
    """Refuse a model that gave these descriptors for `unlike_pictures`, if its scores would mean nothing."""
    if not np.isfinite(descriptors).all():
        raise OcularshardsError(f"{name} gives descriptors that are not finite. Its weights are damaged, or overflow.")
    if spread(descriptors) < _ONE_DESCRIPTOR:
        raise OcularshardsError(
            f"{name} cannot tell pictures apart: it gives unlike ones the same descriptor, so anyone would match "
            "anyone. It is untrained or damaged, or it expects pixels that are normalised in an unusual way."
        )


def open_model(run: StrPath, device: Device, *, trust_code: bool = False, as_faces: bool = False) -> Describer:
    """Open a run or an ONNX file. With `as_faces`, it gives what its teacher would for each whole face."""
    path = model_path(run)
    if as_faces and (is_onnx(path) or not read_card(path).teacher_length):
        cause = "is an ONNX file" if is_onnx(path) else "was trained without --teacher"
        raise OcularshardsError(f"{run} {cause}, so it cannot be matched with faces.")
    model: Describer
    if is_onnx(path):
        with needs("infer"):
            from ocularshards.inference.onnx import OnnxDescriber
        model = OnnxDescriber(path, device)
    else:
        with needs("eval"):
            from ocularshards.inference.torch import TorchDescriber
        model = TorchDescriber.load(path, device, trust_code=trust_code, as_faces=as_faces)
        check_tells_apart(model.forward(unlike_pictures(model.card.geometry.size)), run)
    model.name = str(run)
    return model


def card_of(run: StrPath) -> Card:
    """Return the card of a run, a model file or an ONNX file."""
    return open_model(run, "cpu").card if is_onnx(model_path(run)) else read_card(run)
