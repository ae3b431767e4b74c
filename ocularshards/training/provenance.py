"""run.json: what a run is, and the versions, hardware and options of each time that it was started."""

import dataclasses
import json
import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import torch
from nvidia import dali

from ocularshards import __version__
from ocularshards.errors import OcularshardsError
from ocularshards.files import publish, without_secrets
from ocularshards.machine import processor, usable_cores
from ocularshards.options import TrainOptions
from ocularshards.training.checkpoints import Header
from ocularshards.training.ranks import Ranks
from ocularshards.training.speedups import Choice

RUN = "run.json"


def environment(device: torch.device) -> dict[str, Any]:
    gpu = device.type == "cuda"
    return {
        "versions": {
            "ocularshards": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda if gpu else None,
            "dali": dali.__version__,
        },
        "hardware": {
            "cpu": processor(),
            "cores": usable_cores(),
            "gpu": torch.cuda.get_device_name(device) if gpu else None,
        },
    }


def earlier_starts(folder: Path) -> list[Any]:
    if not (path := folder / RUN).exists():
        return []
    try:
        return list(json.loads(path.read_bytes())["starts"])
    except ValueError, KeyError, TypeError:
        raise OcularshardsError(f"{path} is damaged, or was not written by ocularshards. Move it away.") from None


def record_start(
    folder: Path, header: Header, data: list[str], options: TrainOptions, ranks: Ranks, choice: Choice
) -> None:
    given = {"data": data[0] if len(data) == 1 else data, **dataclasses.asdict(options)}
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": header.position.step,
        "ranks": ranks.size,
        **environment(ranks.device),
        "batch_shrunk_from": header.shrunk_from,
        "speedups": dataclasses.asdict(choice.route),
        "failed_routes": {str(route): cause for route, cause in choice.failed.items()},
        "options": {name: _without_secrets(value) for name, value in given.items()},
    }
    earlier = earlier_starts(folder) if header.position.step else []
    record = {"setup": msgspec.to_builtins(header.config), "starts": [*earlier, start]}
    publish(folder / RUN, json.dumps(record, indent=2).encode() + b"\n")


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_without_secrets, value))
    return without_secrets(value) if isinstance(value, str | Path) else value
