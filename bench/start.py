"""The time from the command `ocularshards train` to the end of its first step, with cold and warm compiler caches."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import torch

from bench import inputs
from bench.steps import CPU_BATCH
from bench.timing import OURS, Race, Settings, log_figures
from ocularshards.models.card import METRICS
from ocularshards.training.records import earlier_starts
from ocularshards.training.step.routes import Route

COLD = "cold caches"
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def races(settings: Settings) -> Iterator[Race]:
    """Yield races of two new runs. The first fills empty caches, and the second, which is ours, finds them full."""
    data = inputs.shard_set(settings).name
    for options, batch_size, case in settings.trainings((128,) if torch.cuda.is_available() else (CPU_BATCH,)):
        arguments = ["--data", data, "--net", options.net, "--recipe", settings.recipe, "--batch-size", str(batch_size)]
        result = Race("start", case, "seconds", {OURS: [], COLD: []}, cost=True)
        for _ in range(settings.repeats):
            folder = Path(tempfile.mkdtemp(dir=settings.scratch))
            for name in (COLD, OURS):
                result.rates[name].append(_seconds_to_first_step(arguments, folder / name, folder))
                result.facts[f"route, {name}"] = str(Route(**earlier_starts(folder / name)[0]["speedups"]))
        log_figures(result)
        yield result


def _seconds_to_first_step(arguments: list[str], run: Path, caches: Path) -> float:
    """Time a run until its first row of metrics, which it writes once the device has finished that step."""
    command = [sys.executable, "-m", "ocularshards", "train", *arguments, "--out", str(run), "--max-steps", "1"]
    environment = os.environ | {name: str(caches / name) for name in _CACHES}
    metrics, started = run / METRICS, time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.01)
        seconds = time.perf_counter() - started
    if process.returncode:
        raise click.ClickException("The training has failed, for the reason above.")
    return seconds
