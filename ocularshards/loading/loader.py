"""Batches of a set as torch tensors, through DALI."""

from collections import deque
from collections.abc import Iterator
from itertools import count, cycle, islice
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from nvidia.dali.plugin.pytorch import feed_ndarray
from torch import Tensor

from ocularshards.devices import choose_device
from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath
from ocularshards.loading import pipeline
from ocularshards.loading.augmentation import DRAWS, Augmentation
from ocularshards.loading.order import Order
from ocularshards.machine import cores_of_rank
from ocularshards.options import Decoder
from ocularshards.shards.shardset import ShardSet

# A batch's rows in the set, their labels, and the arguments of their augmentation.
Selection = tuple[NDArray[np.integer], NDArray[np.integer], dict[str, NDArray[Any]]]
_READ_AHEAD = 8


def empty_batch(crops: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Channels-last images in the type that the pipeline gives on `device`, and labels."""
    kind = torch.float16 if device.type == "cuda" else torch.float32
    images = torch.empty(crops, size, size, 3, dtype=kind, device=device).permute(0, 3, 1, 2)
    return images, torch.empty(crops, dtype=torch.int64, device=device)


class Feed:
    """A running pipeline over an endless sequence of selections."""

    def __init__(
        self,
        shards: ShardSet,
        selections: Iterator[Selection],
        device: torch.device,
        decoder: Decoder,
        threads: int | None,
    ):
        self._device = device
        upcoming = deque(islice(selections, _READ_AHEAD))
        gpu = device.type == "cuda"
        self._pipeline = pipeline.define(
            _batches(shards, upcoming, selections),
            list(upcoming[0][2]),
            shards.manifest.options.geometry,
            len(upcoming[0][0]),
            # One core is left to the thread that launches the steps.
            threads or (min(8, max(1, cores_of_rank() - 1)) if gpu else cores_of_rank()),
            decoder if gpu else None,
            (torch.cuda.current_device() if device.index is None else device.index) if gpu else None,
        )
        self._pipeline.build()

    def read_into(self, images: Tensor, labels: Tensor) -> None:
        """Copy the next batch, in the order of the current stream. DLPack would let DALI's threads break a capture."""
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        for output, target in zip(self._pipeline.run(stream), (images.permute(0, 2, 3, 1), labels), strict=True):
            feed_ndarray(output.as_tensor(), target, stream)


def _batches(shards: ShardSet, upcoming: deque[Selection], selections: Iterator[Selection]) -> Iterator[list[Any]]:
    for later in selections:
        shards.announce(later[0])
        upcoming.append(later)
        rows, labels, arguments = upcoming.popleft()
        yield [
            [np.frombuffer(jpeg, np.uint8) for jpeg in shards.jpegs(rows)],
            labels.astype(np.int64),
            *arguments.values(),
        ]


class Loader:
    """Shuffled, augmented and normalised batches of (images, labels). Iterating gives the rest of the current epoch.

    Args:
        data: The set.
        batch_size: The global batch, of which each rank gets its share.
        seed: Seeds the order and the augmentation.
        step: The batches taken so far. It is the whole state: a loader goes on from it exactly, on any number of ranks.
        rank: This process's number among the `world_size`.
        world_size: The number of processes that share each batch.
        augmentation: How much to vary the crops. Default: not at all.
        rows: The crops to use, by their row in the set. Default: all.
        labels: A label for each of `rows`. Default: the set's.
        device: Where the batches go. Default: the current GPU, if there is one.
        decoder: How JPEGs are decoded for a GPU.
        threads: DALI's threads. Default: from this rank's share of the cores.
    """

    def __init__(
        self,
        data: ShardSet | StrPath,
        batch_size: int,
        *,
        seed: int = 0,
        step: int = 0,
        rank: int = 0,
        world_size: int = 1,
        augmentation: Augmentation | None = None,
        rows: NDArray[np.integer] | None = None,
        labels: NDArray[np.integer] | None = None,
        device: torch.device | str | None = None,
        decoder: Decoder = "hybrid",
        threads: int | None = None,
    ):
        shards = data if isinstance(data, ShardSet) else ShardSet(data)
        rows = np.arange(len(shards), dtype=np.int32) if rows is None else rows
        if not 0 <= rank < world_size <= batch_size <= len(rows):
            raise OcularshardsError(
                f"Rank {rank} of {world_size} cannot share batches of {batch_size} from the {len(rows):,} crops of "
                f"{shards.folder}."
            )
        self.step = step
        self.order = Order(len(rows), batch_size, seed)
        self.device = torch.device(device) if device else _usual_device()
        pipeline.check_dali(self.device)
        self._share, self._size = self.order.share(rank, world_size), shards.manifest.options.size
        labels = shards.labels[rows] if labels is None else labels
        if augmentation and shards.manifest.options.crop != "face":
            augmentation = replace(augmentation, random_crop=False)
        selections = _shuffled(self.order, step, self._share, rows, labels, augmentation, self._size)
        self._feed = Feed(shards, selections, self.device, decoder, threads)

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(len(self) - self.step % len(self)):
            batch = empty_batch(len(self._share), self._size, self.device)
            self.read_into(*batch)
            yield batch

    def read_into(self, images: Tensor, labels: Tensor) -> None:
        """Take the next batch into tensors like those that iterating gives, such as a CUDA graph's."""
        self._feed.read_into(images, labels)
        self.step += 1


def _usual_device() -> torch.device:
    return choose_device("auto", torch.cuda.current_device() if torch.cuda.is_available() else 0)


def _shuffled(
    order: Order,
    first: int,
    share: range,
    rows: NDArray[np.integer],
    labels: NDArray[np.integer],
    augmentation: Augmentation | None,
    size: int,
) -> Iterator[Selection]:
    varied = augmentation if augmentation != Augmentation() else None
    for step in count(first):
        picked = order.crops(step, share)
        yield rows[picked], labels[picked], varied.arguments(order.draws(step, share, DRAWS), size) if varied else {}


class SequentialLoader:
    """Each of `rows` exactly once, unchanged, however often it is iterated to its end. The last batch may be short."""

    def __init__(
        self,
        shards: ShardSet,
        rows: NDArray[np.integer],
        labels: NDArray[np.integer],
        batch_size: int,
        device: torch.device,
        decoder: Decoder,
    ):
        parts: list[Selection] = [
            (rows[at : at + batch_size], labels[at : at + batch_size], {}) for at in range(0, len(rows), batch_size)
        ]
        self._counts, self._size, self._device = [len(part[0]) for part in parts], shards.manifest.options.size, device
        if parts:
            self._feed = Feed(shards, cycle(parts), device, decoder, None)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for crops in self._counts:
            batch = empty_batch(crops, self._size, self._device)
            self._feed.read_into(*batch)
            yield batch
