"""The one DALI pipeline: decode, augment and normalise, on the GPU where there is one."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from nvidia import dali
from nvidia.dali import Pipeline, fn, types

from ocularshards.devices import torch_cuda, unusable
from ocularshards.gpus import installed_gpu
from ocularshards.options import Decoder
from ocularshards.shards.manifest import Geometry
from ocularshards.shards.shardset import MEAN, STD


def check_dali(device: torch.device) -> None:
    """DALI runs wherever torch does, unless it is built for a later CUDA."""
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
    """Each batch holds JPEGs, labels, then the named arguments. Without a `decoder`, all of it runs on the CPU.

    It gives HWC images, float16 on a GPU (which holds the normalised values exactly) and float32 on the CPU.
    """
    pipeline = Pipeline(batch_size, threads, device_id, exec_dynamic=True, prefetch_queue_depth=4)
    with pipeline:
        jpegs, labels, *values = fn.external_source(batches, num_outputs=2 + len(argument_names))
        arguments = dict(zip(argument_names, values, strict=True))
        images = _decode(jpegs, geometry.size, decoder)
        if geometry.crop == "face":
            place = {"crop_pos_x": arguments.get("crop_x", 0.5), "crop_pos_y": arguments.get("crop_y", 0.5)}
            images = fn.crop(images, crop=(geometry.size, geometry.size), **place)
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
