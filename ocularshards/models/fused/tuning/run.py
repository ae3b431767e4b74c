"""A tuning from start to end."""

import importlib
import time
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import loky
import torch
import triton
from triton.runtime.jit import MockTensor

from ocularshards.devices import choose_device, compile_on_node
from ocularshards.errors import OcularshardsError
from ocularshards.machine import usable_cores
from ocularshards.models.backbones import make_backbone
from ocularshards.models.fused import launching, networks, tiles
from ocularshards.models.fused.tuning import timing
from ocularshards.models.fused.tuning.search import Launch, Recording, proposals
from ocularshards.options import TuneOptions
from ocularshards.progress import log

Trial = tuple[Launch, dict[str, int]]
# How often the table is saved, and how long one lot of candidates may take to compile.
_ROUND_SECONDS, _LOT_SECONDS = 45, 16


def tune(options: TuneOptions | None = None) -> Path:
    """Measure the fused kernels' tile sizes on this GPU. Returns the table, which later runs on such a card use.

    It goes on from what is in the table, and saves as it goes.
    """
    options = options or TuneOptions()
    compile_on_node()
    device = choose_device("auto")
    if not torch.cuda.device_count():
        raise OcularshardsError("Tuning needs a GPU, and torch sees none.")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise OcularshardsError("The fused kernels need a card from Ampere on, so there is nothing to tune here.")
    out, nets = Path(options.out or tiles.own_table()), [options.net] if options.net else list(networks.NETWORKS)
    kept = tiles.read_table(out) if out.exists() else {}
    tiles.measured().update(kept)
    try:
        for net in nets:
            tune_network(net, record(net, options.batch_size, options.size, device), 60 * options.minutes, kept, out)
    except torch.OutOfMemoryError:
        raise OcularshardsError("The GPU is out of memory. Tune with a smaller --batch-size.") from None
    return out


def record(net: str, batch_size: int, size: int, device: torch.device) -> Recording:
    backbone = make_backbone(net).to(device).to(memory_format=torch.channels_last)
    images = torch.randn(batch_size, size, size, 3, device=device).half().permute(0, 3, 1, 2)
    if not networks.fits(net, images):
        raise OcularshardsError(f"The fused kernels cannot take {batch_size} crops of {size} px at once.")
    with launching.recording(recording := Recording()):
        networks.FusedBackbone(net, backbone)(images).sum().backward()
    return recording


def tune_network(net: str, recording: Recording, seconds: float, kept: dict[str, Any], out: Path) -> None:
    """Add what is found to `kept`, and write that to `out` after each round."""
    launches, end = recording.launches.values(), time.monotonic() + seconds
    try:
        _try_all([(launch, launch.best) for launch in launches], 600)
        for launch in launches:
            if launch.microseconds == float("inf"):
                launch.shrink_to_fit()
                launch.attempt(launch.best)
        while True:
            kept |= _choose_algorithms(recording)
            tiles.write_table(out, kept)
            tries = sum(len(launch.tried) for launch in launches)
            log.info("%s: %.2f ms in the tuned kernels, after %d tries.", net, recording.microseconds() / 1000, tries)
            if (until := min(end, time.monotonic() + _ROUND_SECONDS)) - time.monotonic() < 2:
                return
            shares = recording.shares()
            while (left := until - time.monotonic()) > 1:
                _try_all(list(islice(proposals(recording.launches, shares), 16 * _workers())), min(left, _LOT_SECONDS))
    finally:
        # A compiler that is stuck on a setting would keep its worker for minutes.
        _compilers().shutdown(kill_workers=True)


def _choose_algorithms(recording: Recording) -> dict[str, Any]:
    """Time each algorithm whole, with the best sizes so far. Returns the table, which the kernels now use."""
    table: dict[str, Any] = {key: launch.best for key, launch in recording.launches.items()}
    tiles.measured().update(table)
    launching.forget_plans()
    for key, each in recording.alternatives.items():
        each.microseconds = {name: timing.captured_microseconds(run) for name, run in each.algorithms.items()}
        table[key] = min(each.microseconds, key=each.microseconds.__getitem__)
    tiles.measured().update(table)
    torch.cuda.empty_cache()
    return table


def _workers() -> int:
    """Each opens the GPU, which takes some hundreds of megabytes there."""
    gigabytes = torch.cuda.get_device_properties().total_memory >> 30 if torch.cuda.is_available() else 0
    return max(1, min(usable_cores() - 1, gigabytes // 4))


def _compilers() -> Any:
    """The same pool each time, or a new one where a compiler has crashed."""
    return loky.get_reusable_executor(_workers(), timeout=600)


def _try_all(trials: list[Trial], seconds: float) -> None:
    """Compile on other cores, and time each candidate here as it arrives."""
    futures = {}
    with suppress(TimeoutError, BrokenExecutor):
        pool = _compilers()
        for launch, sizes in trials:
            kinds = {
                key: value.dtype if isinstance(value, torch.Tensor) else value
                for key, value in launch.arguments.items()
            }
            future = pool.submit(_compile, launch.kernel.fn.__module__, launch.kernel.__name__, kinds, sizes)
            futures[future] = launch, sizes
        for future in as_completed(futures, seconds):
            launch, sizes = futures[future]
            with suppress(triton.OutOfResources):
                if future.result():
                    launch.attempt(sizes)
    for future in futures:
        future.cancel()


def _compile(module: str, name: str, arguments: dict[str, Any], sizes: dict[str, int]) -> bool:
    """In a worker, into Triton's cache on the disk."""
    stand_ins = {
        key: MockTensor(value) if isinstance(value, torch.dtype) else value for key, value in arguments.items()
    }
    try:
        kernel = getattr(importlib.import_module(module), name)
        kernel.run(grid=(1,), warmup=True, **stand_ins, **{key: size for key, size in sizes.items() if key != "WAVES"})
    except Exception:  # Some settings are beyond the compiler.
        return False
    return True
