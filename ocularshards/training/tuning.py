"""Tuning the fused kernels for the built-in backbones on this GPU."""

from pathlib import Path

import torch

from ocularshards.errors import OcularshardsError
from ocularshards.hardware.torch import choose_device, compile_on_node
from ocularshards.kernels import launching, networks, tiles
from ocularshards.kernels.tuning import Recording, tune_network
from ocularshards.models.backbones import FUSED, backbone_spec, make_backbone
from ocularshards.options import TuneOptions


def tune(options: TuneOptions | None = None) -> Path:
    """Measure the fused kernels' tile sizes on this GPU. Returns the table, which later runs on such a card use.

    It goes on from what is in the table, and saves as it goes.

    Args:
        options: Those of `ocularshards tune`.
    """
    options = options or TuneOptions()
    if options.net not in (None, *FUSED):
        raise OcularshardsError(f"--net must be one of {', '.join(FUSED)}, which have fused kernels to tune.")
    compile_on_node()
    device = choose_device("auto")
    if not torch.cuda.device_count():
        raise OcularshardsError("Tuning needs a GPU, and torch sees none.")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise OcularshardsError("The fused kernels need a card from Ampere on, so there is nothing to tune here.")
    out, nets = Path(options.out or tiles.own_table()), [options.net] if options.net else FUSED
    kept = tiles.read_table(out) if out.exists() else {}
    tiles.measured().update(kept)
    try:
        for net in nets:
            tune_network(net, record(net, options.batch_size, options.size, device), 60 * options.minutes, kept, out)
    except torch.OutOfMemoryError:
        raise OcularshardsError("The GPU is out of memory. Tune with a smaller --batch-size.") from None
    return out


def record(net: str, batch_size: int, size: int, device: torch.device) -> Recording:
    backbone = make_backbone(net, size).to(device).to(memory_format=torch.channels_last)
    images = torch.randn(batch_size, size, size, 3, device=device).half().permute(0, 3, 1, 2)
    fused_pass = str(backbone_spec(net).fused_pass)
    if not networks.fits(fused_pass, images):
        raise OcularshardsError(f"The fused kernels cannot take {batch_size} crops of {size} px at once.")
    recording = Recording()
    with launching.recording(recording):
        networks.FusedBackbone(fused_pass, backbone)(images).sum().backward()
    return recording
