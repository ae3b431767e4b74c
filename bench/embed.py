"""`embed` on a set, from loading the model to the finished file, beside eager PyTorch with a DataLoader."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench import inputs
from bench.steps import untrained
from bench.timing import OURS, Contender, Race, Settings, race
from ocularshards import BuildOptions, ShardSet, build, embed, export, load_model
from ocularshards.base.threads import usable_cores
from ocularshards.hardware.cpu import keep_freed_memory
from ocularshards.hardware.torch import choose_device
from ocularshards.models.model import save_model

EAGER = "eager PyTorch"


def eager(model_file: Path, data: Path, out: Path) -> float:
    """Time eager PyTorch: channels-last, without gradients, at its fastest batch, and with our allocator setting."""
    keep_freed_memory()
    device = choose_device("auto")
    model, on_gpu = load_model(model_file, device), device.type == "cuda"
    loader = torch.utils.data.DataLoader(
        ShardSet(data),  # type: ignore[arg-type, var-annotated]
        batch_size=512 if on_gpu else 8,
        num_workers=min(8, usable_cores()) if on_gpu else 0,
        pin_memory=on_gpu,
    )
    with torch.inference_mode():
        descriptors = torch.cat([model(crops.to(device, non_blocking=True)) for crops, _ in loader])
    np.save(out, descriptors.cpu().numpy())
    return len(descriptors)


def races(settings: Settings) -> Iterator[Race]:
    folder, on_gpu = settings.scratch / "embed", choose_device("auto").type == "cuda"
    data = settings.data or folder / "set"
    if settings.data is None:
        photos = inputs.synthetic_photos(folder / "drawn", 30, 10, 75)
        faces = max(60, settings.count // (2 if on_gpu else 50))
        build(inputs.repeated(photos, folder / "photos", faces), data, BuildOptions(keep_all=True))
    for net in settings.nets:
        model = untrained(net, 2, ShardSet(data).manifest.options.size)
        (folder / net).mkdir(parents=True)
        run, exported, quantized = (folder / net / name for name in ("model.safetensors", "float.onnx", "int8.onnx"))
        save_model(run, model.card, model.state_dict())
        export(run, exported)
        files = {"its run": run, "ONNX": exported}
        if not on_gpu:
            export(run, quantized, int8=True, data=data)
            files["int8"] = quantized
        for kind, file in files.items():
            contenders: dict[str, Contender] = {
                OURS: partial(embed, file, data, folder / "ours.parquet"),
                EAGER: partial(eager, run, data, folder / "eager.npy"),
            }
            yield race("embed", f"{net}, from {kind}", "crops/s", contenders, settings.repeats, warm_up=on_gpu)
