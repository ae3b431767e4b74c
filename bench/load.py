"""Loading alone: with a warp and a change of colour, then from a cold disk, then from S3."""

from collections.abc import Iterator

from bench import disk, inputs, stream
from bench.baselines import loading
from bench.steps import repeating
from bench.timing import OURS, Race, Settings, race
from ocularshards import Augmentation, Loader
from ocularshards.base.threads import usable_cores
from ocularshards.hardware.torch import choose_device
from ocularshards.loading.loader import empty_batch


def races(settings: Settings) -> Iterator[Race]:
    yield from _augmented(settings)
    yield from disk.races(settings)
    yield from stream.races(settings)


def _augmented(settings: Settings) -> Iterator[Race]:
    device = choose_device("auto")
    usual, place = (1024, "GPU") if device.type == "cuda" else (128, "CPU")
    if not settings.wants(f"batch {usual} on the {place}"):
        return
    shards = inputs.shard_set(settings)
    batch_size = min(len(shards), usual)
    # Its workers are forked, so before any pipeline has threads.
    pillow, ahead = loading.pillow_reader(shards, batch_size, device, usable_cores())
    loader = Loader(shards, batch_size, augmentation=Augmentation(turn=10, brightness=0.2), device=device)
    batch = empty_batch(batch_size, shards.manifest.options.size, device)
    readers = {
        OURS: lambda: loader.read_into(*batch),
        "DALI's own reader": loading.dali_reader(shards, batch_size, device),
        "webdataset with Pillow": pillow,
    }
    # Enough batches that those prepared between the rounds hardly count.
    contenders = {name: repeating(read, max(40, 6 * ahead), batch_size, device) for name, read in readers.items()}
    yield race("load", f"batch {batch_size} on the {place}", "crops/s", contenders, settings.repeats)
