"""From the JPEGs of crops to their descriptors, whichever library runs the model."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import length_hint
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ocularshards.background import map_ahead
from ocularshards.cropping.jpeg import Pixels
from ocularshards.inference.thresholds import Thresholds
from ocularshards.inference.vectors import Floats, check_descriptors
from ocularshards.models.card import Card
from ocularshards.shards.pixels import decode_crop

if TYPE_CHECKING:
    from ocularshards.shards.shardset import ShardSet


class Describer(ABC):
    """Descriptors are float32 on any device: χ² on rounded values is another number."""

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

    @abstractmethod
    def forward(self, crops: Pixels) -> Floats:
        """Of RGB crops, N × size × size × 3. Several threads may call it at once."""

    def describe(self, jpegs: Iterable[bytes], *, mirrored: bool = False) -> Iterator[Floats]:
        """In batches, in the order given."""
        size = self.card.geometry.size

        def work(part: Sequence[bytes]) -> Floats:
            crops = np.stack([decode_crop(jpeg, size)[:, :: -1 if mirrored else 1] for jpeg in part])
            return check_descriptors(self.forward(crops), self.name)

        # A few crops are spread over the threads too.
        batch = min(self.batch, math.ceil(length_hint(jpegs) / self.threads) or self.batch)
        remaining = iter(jpegs)
        parts = iter(lambda: list(islice(remaining, batch)), [])
        return map_ahead(work, parts, self.threads)

    def scan(
        self, shards: ShardSet, rows: NDArray[np.integer], *, mirrored: bool = False
    ) -> Iterator[tuple[list[int], Floats]]:
        """Some places in `rows` and the descriptors of those crops, in the order in which the set stores them."""
        places: deque[int] = deque()

        def jpegs() -> Iterator[bytes]:
            for part, stored in shards.scan(rows):
                places.extend(part.tolist())
                yield from stored

        for batch in self.describe(jpegs(), mirrored=mirrored):
            yield [places.popleft() for _ in batch], batch

    def describe_rows(
        self,
        shards: ShardSet,
        rows: NDArray[np.integer],
        advance: Callable[[int], None] = lambda count: None,
        *,
        mirrored: bool = False,
    ) -> Floats:
        found = None
        for places, batch in self.scan(shards, rows, mirrored=mirrored):
            if found is None:
                found = np.empty((len(rows), batch.shape[1]), np.float32)
            found[places] = batch
            advance(len(batch))
        assert found is not None
        return found
