"""A rank's batches as stored JPEGs, before any decoding. It needs no torch."""

import math
from collections.abc import Buffer, Generator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import count, tee

import numpy as np
from numpy.typing import NDArray

from ocularshards.base.files import StrPath
from ocularshards.errors import OcularshardsError
from ocularshards.loading.order import Order
from ocularshards.shards.cache import DEPENDABLE_SHARE
from ocularshards.shards.read import Layout, Rows, StreamReader, random_reader
from ocularshards.shards.shardset import Data, SetUnion

# The window that mixes the whole set at once.
WHOLE_SET = 0
# Each has many divisors. Nodes share no lane where their number is one of those.
_WINDOWS = (240, 120, 48, 24, 12, 8, 6, 4)
_LEAST_DEFAULT, _USUAL = 12, 48
# A set within both of these is read whole in a moment.
_FEW_SHARDS, _FEW_BYTES = 8, 64e6
# For each lane, the blocks that are fetched ahead.
_LEAST_AHEAD, _MOST_AHEAD = 0.5, 4
# They wait in a rank's memory. This is half a second's worth for the fastest GPU.
_MOST_CROPS_AHEAD = 16_000


@dataclass(eq=False)
class JpegBatches:
    """A rank's (JPEGs, labels) from `step` on, without end. The fields are the arguments of `Loader` of their names."""

    data: Data | SetUnion
    batch_size: int
    _: KW_ONLY
    seed: int = 0
    step: int = 0
    rank: int = 0
    world_size: int = 1
    rows: Rows | None = None
    labels: NDArray[np.integer] | None = None
    held_out: Rows | None = None
    window: int | None = None
    cache: StrPath | None = None
    cache_limit: float | None = None

    def __post_init__(self) -> None:
        self.sets = SetUnion.of(self.data, self.cache, self.cache_limit)
        self._rows = np.arange(len(self.sets), dtype=np.int32) if self.rows is None else np.asarray(self.rows)
        if not 0 <= self.rank < self.world_size <= self.batch_size <= len(self._rows):
            raise OcularshardsError(
                f"Rank {self.rank} of {self.world_size} cannot share batches of {self.batch_size} from the "
                f"{len(self._rows):,} crops of {self.sets.name}."
            )
        if self.window is not None and not 0 <= self.window <= self.batch_size:
            raise OcularshardsError(f"The window must be between 0 and the batch size, not {self.window}.")
        sizing, is_new = WindowSizing(self.sets.layout, len(self._rows), self.batch_size), self.window is None
        self.window = sizing.choose(self.cache_limit) if self.window is None else self.window
        sizing.check_cache(self.window, is_new=is_new)
        groups = None if self.window == WHOLE_SET else self.sets.layout.group(self._rows)
        self.order = Order(len(self._rows), self.batch_size, self.seed, groups, max(1, self.window))
        self.share = self.order.share(self.rank, self.world_size)
        self._ahead = sizing.steps_ahead(self.window, len(self.share))

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def __iter__(self) -> Generator[tuple[Sequence[Buffer], NDArray[np.integer]]]:
        layout = self.sets.layout
        reader = random_reader(layout) if self.window == WHOLE_SET else StreamReader(layout, self.held_out)
        announced, given = tee(self.order.crops(step, self.share) for step in count(self.step))
        for jpegs in reader.batches((self._rows[picked] for picked in announced), self._ahead):
            picked = next(given)
            yield jpegs, self.sets.labels[self._rows[picked]] if self.labels is None else self.labels[picked]


@dataclass(frozen=True, slots=True)
class WindowSizing:
    """The choice of a window, and of how far to fetch ahead, for the cache that there is."""

    layout: Layout
    # How many of its crops are read, and in batches of how many over all ranks.
    crops: int
    batch_size: int

    def choose(self, cache_limit: float | None) -> int:
        """Return a new run's window. It depends on the sets, the batch and a limit in GB that the user has given."""
        windows = self._candidates()
        fitting = (window for window in windows if cache_limit is None or self.least_cache(window) <= cache_limit * 1e9)
        return next(fitting, windows[-1])

    def least_cache(self, window: int) -> int:
        """Return the bytes of cache that a window needs."""
        # Beside the whole set there are the crops that are held out, and the file system's rounding.
        whole = math.ceil(1.1 * self.layout.size)
        if window == WHOLE_SET:
            return whole
        lane = self.layout.largest_fetch() * (1 + max(_LEAST_AHEAD, 1 / self._steps_per_block(window)))
        return min(whole, math.ceil(self._table_bytes() + window * lane / DEPENDABLE_SHARE))

    def check_cache(self, window: int, *, is_new: bool) -> None:
        """Refuse a cache that the window does not fit into."""
        room = self.layout.room()
        if room < self.least_cache(window):
            least = min(map(self.least_cache, self._candidates() if is_new else [window]))
            purpose = "to mix the crops well" if is_new else "for the order that this run began with"
            if least <= room:
                raise OcularshardsError(
                    f"The cache's disk has too little room for the usual window. Name a --cache with more, or pass "
                    f"--cache-limit {room / 1e9:.3g} for a smaller window."
                )
            raise OcularshardsError(
                f"The cache may take {room / 1e9:.3g} GB, which is too little {purpose}. The least that would do is "
                f"--cache-limit {_rounded_up(least / 1e9):g}, in a --cache that has that much room."
            )

    def steps_ahead(self, window: int, share: int) -> int:
        """Return how many batches to fetch ahead, for a rank that takes `share` crops of each."""
        if window == WHOLE_SET:
            return 8
        blocks: float = _MOST_AHEAD
        if (room := self.layout.room()) < self.least_cache(WHOLE_SET):
            fitting = DEPENDABLE_SHARE * (room - self._table_bytes()) / self.layout.largest_fetch() / window
            blocks = min(blocks, fitting - 1)
        # A small set is not fetched whole for a few steps.
        steps = min(blocks * self._steps_per_block(window), self.crops / self.batch_size / 8, _MOST_CROPS_AHEAD / share)
        return max(1, int(steps))

    def _candidates(self) -> list[int]:
        """Return the windows from the default to the least that mixes well."""
        largest = min(max(_USUAL, self.batch_size / 16), max(_LEAST_DEFAULT, self.layout.block_count / 4))
        default, *smaller = (min(window, self.batch_size) for window in _WINDOWS if window <= largest)
        # A window must hold more than a batch or two to mix at all.
        windows = [default, *(window for window in smaller if self._steps_per_block(window) >= 2)]
        is_small = self.layout.shard_count <= _FEW_SHARDS and self.layout.size <= _FEW_BYTES
        return [WHOLE_SET, *windows] if is_small else windows

    def _steps_per_block(self, window: int) -> float:
        """Return how long a lane takes to go through a block."""
        return self.crops / self.layout.block_count * window / self.batch_size

    def _table_bytes(self) -> int:
        return sum(table.size for store in self.layout.stores for table in store.manifest.tables)


def _rounded_up(number: float) -> float:
    """Round up to two digits."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 1)
    return math.ceil(number / unit) * unit
