"""Stock ways to read the shards, each with a warp and a change of colour."""

import io
import random
from collections.abc import Callable
from typing import Any

import torch
import webdataset
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from PIL import Image, ImageEnhance
from torch.utils.data import DataLoader
from torchvision.transforms.functional import pil_to_tensor

from ocularshards import ShardSet


def dali_reader(shards: ShardSet, batch_size: int, device: torch.device) -> Callable[[], Any]:
    """Return `readers.webdataset` and the decoder at their defaults, on the four threads of DALI's examples."""
    gpu, middle = device.type == "cuda", [shards.manifest.options.size / 2] * 2

    def graph() -> Any:
        paths = [str(path) for path in shards.paths]
        indexes = [str(path.with_suffix(".idx")) for path in shards.paths]
        jpegs, _ = fn.readers.webdataset(paths=paths, index_paths=indexes, ext=["jpg", "cls"], random_shuffle=True)
        images = fn.decoders.image(jpegs, device="mixed" if gpu else "cpu")
        images = fn.warp_affine(
            images, matrix=fn.transforms.rotation(angle=fn.random.uniform(range=(-10, 10)), center=middle)
        )
        images = fn.color_twist(images, brightness=fn.random.uniform(range=(0.8, 1.2)))
        return fn.crop_mirror_normalize(
            images, mean=127.5, std=128, dtype=types.FLOAT16 if gpu else types.FLOAT, output_layout="HWC"
        )

    pipeline = pipeline_def(graph)(batch_size=batch_size, num_threads=4, device_id=0 if gpu else None)
    return DALIGenericIterator(pipeline, ["images"]).__next__  # type: ignore[no-any-return]


def _varied(jpeg: bytes) -> torch.Tensor:
    image = Image.open(io.BytesIO(jpeg)).rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR)
    pixels: torch.Tensor = pil_to_tensor(ImageEnhance.Brightness(image).enhance(random.uniform(0.8, 1.2)))
    return pixels


def pillow_reader(
    shards: ShardSet, batch_size: int, device: torch.device, workers: int
) -> tuple[Callable[[], Any], int]:
    """Return webdataset and Pillow on all cores, and how many batches its workers can have ready in advance."""
    samples = webdataset.WebDataset([str(path) for path in shards.paths], resampled=True, shardshuffle=False)
    dataset = samples.shuffle(1000).to_tuple("jpg", "cls").map_tuple(_varied, int)
    batches = iter(
        DataLoader(dataset, batch_size, num_workers=workers, pin_memory=device.type == "cuda", prefetch_factor=1)
    )
    return lambda: (next(batches)[0].to(device, non_blocking=True) - 127.5) / 128, workers
