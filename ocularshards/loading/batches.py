"""A rank's batches as stored JPEGs, before any decoding. It needs no torch."""

from collections.abc import Generator
from itertools import count, tee

import numpy as np
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath
from ocularshards.loading.order import Order
from ocularshards.loading.window import WHOLE_SET, WindowSizing
from ocularshards.shards.reader import RandomReader, Reader, Rows, StreamReader
from ocularshards.shards.union import Data, SetUnion


class JpegBatches:
    """Iterating gives (JPEGs, labels) from `step` on, without end. The arguments are those of `Loader`."""

    def __init__(
        self,
        data: Data | SetUnion,
        batch_size: int,
        *,
        seed: int = 0,
        step: int = 0,
        rank: int = 0,
        world_size: int = 1,
        rows: Rows | None = None,
        labels: NDArray[np.integer] | None = None,
        held_out: Rows | None = None,
        window: int | None = None,
        cache: StrPath | None = None,
        cache_limit: float | None = None,
    ):
        self.sets = SetUnion.of(data, cache, cache_limit)
        self._rows = np.arange(len(self.sets), dtype=np.int32) if rows is None else np.asarray(rows)
        if not 0 <= rank < world_size <= batch_size <= len(self._rows):
            raise OcularshardsError(
                f"Rank {rank} of {world_size} cannot share batches of {batch_size} from the {len(self._rows):,} crops "
                f"of {self.sets.name}."
            )
        if window is not None and not 0 <= window <= batch_size:
            raise OcularshardsError(f"The window must be between 0 and the batch size, not {window}.")
        if labels is None:
            labels = self.sets.labels if rows is None else self.sets.labels[rows]
        self._labels, self._first_step = labels, step
        layout = self.sets.layout
        sizing = WindowSizing(layout, len(self._rows), batch_size)
        self.window = sizing.choose(cache_limit) if window is None else window
        sizing.check_cache(self.window, is_new=window is None)
        if self.window == WHOLE_SET:
            self.order = Order(len(self._rows), batch_size, seed)
        else:
            self.order = Order(len(self._rows), batch_size, seed, layout.group(self._rows), self.window)
        self.share = self.order.share(rank, world_size)
        self._ahead = sizing.steps_ahead(self.window, len(self.share))
        self.held_out = None if held_out is None else StreamReader(layout, held_out)

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def __iter__(self) -> Generator[tuple[list[bytes], NDArray[np.integer]]]:
        reader: Reader
        if self.window == WHOLE_SET:
            reader = RandomReader(self.sets.layout)
        else:
            reader = StreamReader(self.sets.layout, self._rows, self.held_out)
        announced, given = tee(self.order.crops(step, self.share) for step in count(self._first_step))
        for jpegs in reader.batches((self._rows[picked] for picked in announced), self._ahead):
            yield jpegs, self._labels[next(given)]
