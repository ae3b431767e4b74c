"""Batches of a set as torch tensors, through DALI."""

from collections.abc import Buffer, Generator, Iterator, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any

import cv2
import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from nvidia import dali
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import feed_ndarray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ocularshards.base.files import StrPath
from ocularshards.hardware.cpu import cores_of_rank
from ocularshards.hardware.gpus import installed_gpu
from ocularshards.hardware.torch import choose_device, torch_cuda, unusable
from ocularshards.loading.augmentation import DRAWS, Augmentation
from ocularshards.loading.batches import JpegBatches
from ocularshards.options import Decoder
from ocularshards.shards.format import Geometry
from ocularshards.shards.read import PickingReader, Rows
from ocularshards.shards.shardset import MEAN, STD, Data, SetUnion

# A batch's JPEGs, their labels, and the arguments of their augmentation.
Inputs = tuple[Sequence[Buffer], NDArray[np.integer], dict[str, NDArray[Any]]]


def empty_batch(crops: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return channels-last images in the type that the pipeline gives on `device`, and labels."""
    kind = torch.float16 if device.type == "cuda" else torch.float32
    images = torch.empty(crops, size, size, 3, dtype=kind, device=device).permute(0, 3, 1, 2)
    return images, torch.empty(crops, dtype=torch.int64, device=device)


class Feed:
    """A running pipeline over an endless sequence of inputs."""

    def __init__(
        self,
        inputs: Iterator[Inputs],
        argument_names: Sequence[str],
        geometry: Geometry,
        batch_size: int,
        device: torch.device,
        decoder: Decoder,
        threads: int | None,
    ):
        self._device = device
        gpu = device.type == "cuda"
        # On a GPU, one core is left to the thread that launches the steps.
        threads = threads or (min(8, max(1, cores_of_rank() - 1)) if gpu else cores_of_rank())
        number = None
        if gpu:
            number = torch.cuda.current_device() if device.index is None else device.index
        self._pipeline = define(
            map(_as_arrays, inputs), argument_names, geometry, batch_size, threads, decoder if gpu else None, number
        )
        self._pipeline.build()

    def read_into(self, images: Tensor, labels: Tensor) -> None:
        """Copy the next batch, in the order of the current stream. DLPack would let DALI's threads break a capture."""
        if self._device.type == "cpu":
            for target, source in zip((images, labels), self.read(len(labels), images.shape[-1]), strict=True):
                target.copy_(source)
            return
        stream = torch.cuda.current_stream(self._device)
        for output, target in zip(self._pipeline.run(stream), (images.permute(0, 2, 3, 1), labels), strict=True):
            feed_ndarray(output.as_tensor(), target, stream)

    def read(self, crops: int, size: int) -> tuple[Tensor, Tensor]:
        """Return the next batch in tensors of its own. On the CPU those are DALI's, which it does not use again."""
        if self._device.type == "cpu":
            images, labels = (from_dlpack(output.as_tensor()) for output in self._pipeline.run())
            return (_normalised(images) if images.dtype == torch.uint8 else images).permute(0, 3, 1, 2), labels
        batch = empty_batch(crops, size, self._device)
        self.read_into(*batch)
        return batch


def _normalised(images: Tensor) -> Tensor:
    """Return exactly what DALI's operator would, which on a CPU takes two thirds as long as decoding does."""
    pixels = images.numpy().reshape(len(images), -1)
    return torch.from_numpy(cv2.addWeighted(pixels, 1 / STD, pixels, 0, -MEAN / STD, dtype=cv2.CV_32F)).view(
        images.shape
    )


def _as_arrays(inputs: Inputs) -> list[Any]:
    jpegs, labels, arguments = inputs
    return [[np.frombuffer(jpeg, np.uint8) for jpeg in jpegs], labels.astype(np.int64), *arguments.values()]


class Loader:
    """Shuffled, augmented and normalised batches of (images, labels). Iterating gives the rest of the current epoch.

    Args:
        data: A set, its folder or its URL; or a list of those.
        batch_size: The global batch, of which each rank gets its share.
        seed: Seeds the order and the augmentation.
        step: The batches taken so far. It is the whole state: a loader goes on from it exactly, on any number of ranks.
        rank: This process's number among the `world_size`.
        world_size: The number of processes that share each batch.
        augmentation: How much to vary the crops. Default: not at all.
        rows: The crops to use, by their row in the set. Default: all.
        labels: A label for each of `rows`. Default: the set's.
        held_out: Rows that will be read between epochs. From a URL, their crops are kept as their blocks pass by.
        window: How many blocks are mixed at a time, or 0 for the whole set. Default: chosen, and kept in `window`.
        cache: For a URL, the folder for what is fetched. Default: on the node's own disk.
        cache_limit: The most GB in that folder. The default window shrinks to fit it.
        device: Where the batches go. Default: the current GPU, if there is one.
        decoder: How JPEGs are decoded for a GPU.
        threads: DALI's threads. Default: from this rank's share of the cores.
    """

    def __init__(
        self,
        data: Data | SetUnion,
        batch_size: int,
        *,
        seed: int = 0,
        step: int = 0,
        rank: int = 0,
        world_size: int = 1,
        augmentation: Augmentation | None = None,
        rows: Rows | None = None,
        labels: NDArray[np.integer] | None = None,
        held_out: Rows | None = None,
        window: int | None = None,
        cache: StrPath | None = None,
        cache_limit: float | None = None,
        device: torch.device | str | None = None,
        decoder: Decoder = "hybrid",
        threads: int | None = None,
    ):
        arguments = locals()
        self.device = torch.device(device) if device else _usual_device()
        check_dali(self.device)
        self.batches = JpegBatches(**{field.name: arguments[field.name] for field in fields(JpegBatches)})
        self.step, self.order, self.window = step, self.batches.order, self.batches.window
        geometry = self.batches.sets.geometry
        augmentation = augmentation or Augmentation()
        if geometry.crop != "face":
            augmentation = replace(augmentation, random_crop=False)
        names = list(augmentation.arguments(np.zeros((1, DRAWS)), geometry.size))
        self._inputs = _augmented(self.batches, step, augmentation if names else None)
        self._feed = Feed(self._inputs, names, geometry, len(self.batches.share), self.device, decoder, threads)

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(len(self) - self.step % len(self)):
            batch = self._feed.read(len(self.batches.share), self.batches.sets.geometry.size)
            self.step += 1
            yield batch

    def read_into(self, images: Tensor, labels: Tensor) -> None:
        """Take the next batch into tensors like those that iterating gives, such as a CUDA graph's."""
        self._feed.read_into(images, labels)
        self.step += 1

    def close(self) -> None:
        """Stop fetching ahead."""
        self._inputs.close()


def _usual_device() -> torch.device:
    return choose_device("auto", torch.cuda.current_device() if torch.cuda.is_available() else 0)


def _augmented(batches: JpegBatches, first: int, augmentation: Augmentation | None) -> Generator[Inputs]:
    for step, (jpegs, labels) in enumerate(batches, first):
        arguments = {}
        if augmentation:
            draws = batches.order.draws(step, batches.share, DRAWS)
            arguments = augmentation.arguments(draws, batches.sets.geometry.size)
        yield jpegs, labels, arguments


class SequentialLoader:
    """A loader that gives each of `rows` exactly once, unchanged, however often it is iterated to its end.

    The crops come in the order of their blocks, and the last batch may be short.
    """

    def __init__(
        self,
        sets: SetUnion,
        rows: Rows,
        labels: NDArray[np.integer],
        batch_size: int,
        device: torch.device,
        decoder: Decoder,
    ):
        self._counts = [min(batch_size, len(rows) - at) for at in range(0, len(rows), batch_size)]
        self._size = sets.geometry.size
        if self._counts:
            inputs = self._sweeps(PickingReader(sets.layout), rows, labels)
            self._feed = Feed(inputs, [], sets.geometry, self._counts[0], device, decoder, None)

    def _sweeps(self, reader: PickingReader, rows: Rows, labels: NDArray[np.integer]) -> Iterator[Inputs]:
        while True:
            crops = (crop for places, jpegs in reader.scan(rows) for crop in zip(jpegs, places, strict=True))
            for count in self._counts:
                jpegs, places = zip(*islice(crops, count), strict=True)
                yield jpegs, labels[list(places)], {}

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for crops in self._counts:
            yield self._feed.read(crops, self._size)


def check_dali(device: torch.device) -> None:
    """Refuse a DALI that is built for a later CUDA than the driver runs."""
    # Its digits are those of a version like 13.4.92.
    cuda = int(str(dali.__cuda_version__)[:2])
    if device.type != "cuda" or cuda <= (torch_cuda() or 0):
        return
    gpu = installed_gpu()
    if gpu and not gpu.runs(cuda):
        raise unusable(gpu, f"DALI for CUDA {cuda}", cuda)


def define(
    batches: Iterator[list[Any]],
    argument_names: Sequence[str],
    geometry: Geometry,
    batch_size: int,
    threads: int,
    decoder: Decoder | None,
    device_id: int | None,
) -> Pipeline:
    """Define the pipeline for batches of JPEGs, labels and the named arguments. Without a `decoder` it uses no GPU.

    It gives HWC images, float16 on a GPU (which holds the normalised values exactly) and float32 on the CPU. There,
    crops that are not varied stay uint8, for `Feed` to normalise.
    """
    pipeline = Pipeline(batch_size, threads, device_id, exec_dynamic=True, prefetch_queue_depth=4)
    with pipeline:
        jpegs, labels, *values = fn.external_source(batches, num_outputs=2 + len(argument_names))
        arguments = dict(zip(argument_names, values, strict=True))
        images = _decode(jpegs, geometry.size, decoder)
        if geometry.crop == "face":
            place = {"crop_pos_x": arguments.get("crop_x", 0.5), "crop_pos_y": arguments.get("crop_y", 0.5)}
            images = fn.crop(images, crop=(geometry.size, geometry.size), **place)
        if decoder or arguments:
            images = fn.crop_mirror_normalize(
                _augment(images, arguments, geometry.size),
                mean=MEAN,
                std=STD,
                mirror=arguments.get("mirror", 0),
                dtype=types.FLOAT16 if decoder else types.FLOAT,
                output_layout="HWC",
            )
        pipeline.set_outputs(images, labels.gpu() if decoder else labels)
    return pipeline


def _decode(jpegs: Any, size: int, decoder: Decoder | None) -> Any:
    if decoder in (None, "cpu"):
        images = fn.decoders.image(jpegs, device="cpu")
        return images.gpu() if decoder else images
    return fn.decoders.image(
        jpegs,
        device="mixed",
        # DALI's default sends most crops to the hardware unit, which slows the training step beside it.
        hw_decoder_load=1.0 if decoder == "hardware" else 0.0,
        # As libjpeg does, so that training and evaluation see the same pixels.
        jpeg_fancy_upsampling=True,
        preallocate_height_hint=size,
        preallocate_width_hint=size,
        affine=False,
    )


def _augment(images: Any, arguments: dict[str, Any], size: int) -> Any:
    if "matrix" in arguments:
        images = fn.warp_affine(images, matrix=arguments["matrix"])
    if "hue" in arguments:
        images = fn.color_twist(
            images, **{name: arguments[name] for name in ("brightness", "contrast", "saturation", "hue")}
        )
    if "sigma" in arguments:
        images = fn.gaussian_blur(images, sigma=arguments["sigma"], window_size=9)
    if "reduced" in arguments:
        images = fn.resize(images, resize_x=arguments["reduced"], resize_y=arguments["reduced"], minibatch_size=256)
        images = fn.resize(images, resize_x=size, resize_y=size, minibatch_size=256)
    if "erase_shape" in arguments:
        images = fn.erase(images, anchor=arguments["erase_anchor"], shape=arguments["erase_shape"], fill_value=128)
    return images
