"""What a run writes: checkpoints and models, run.json, and what it measures about itself."""

import dataclasses
import io
import json
import pickle
import platform
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from nvidia import dali
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from ocularshards import __version__
from ocularshards.base.files import publish, publishing
from ocularshards.base.progress import log
from ocularshards.base.records import Record, decode, encode
from ocularshards.base.threads import usable_cores
from ocularshards.errors import OcularshardsError, without_secrets
from ocularshards.hardware.cpu import processor
from ocularshards.models.card import CHECKPOINT, METRICS, MODEL, RUN, Card
from ocularshards.models.model import save_model
from ocularshards.options import TrainOptions
from ocularshards.training.config import RunConfig, default_recipe
from ocularshards.training.ranks import Ranks
from ocularshards.training.recipe import Position
from ocularshards.training.step.choice import Choice

FORMAT_VERSION = 2
CURVES = "curves.png"
Row = dict[str, Any]


class Header(Record, frozen=True):
    config: RunConfig = msgspec.field(name="setup")
    card: Card
    position: Position
    # The default batch, if that did not fit a GPU's memory. The rates then follow the smaller one.
    shrunk_from: int | None = None
    format_version: int = FORMAT_VERSION


def read_checkpoint(folder: Path) -> tuple[Header, dict[str, Any]] | None:
    """Return a run's header, and the state that `Step.restore` takes."""
    path = folder / CHECKPOINT
    if not path.exists():
        return None
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        return decode(stored["header"], Header, FORMAT_VERSION, path), stored["state"]
    except RuntimeError, EOFError, KeyError, TypeError, IndexError, OSError, ValueError, pickle.UnpicklingError:
        raise OcularshardsError(f"{path} is damaged, or was not written by ocularshards.") from None


class Saver:
    """A writer of one state at a time, in a thread. A file is replaced only once the new one is whole.

    `completed_card` reads the training data, so it is called in that thread too, until it has succeeded once.
    """

    def __init__(self, folder: Path, completed_card: Callable[[], Card]):
        self._folder, self._completed_card = folder, completed_card
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, header: Header, state: dict[str, Any], *, with_model: bool) -> None:
        self.wait()
        self._writing = self._thread.submit(self._write, header, state, with_model)

    def wait(self) -> None:
        """Wait for the last write, and raise what it raised."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, header: Header, state: dict[str, Any], with_model: bool) -> None:
        model_card = replace(header.card, photos=None)
        try:
            model_card = self._completed_card()
            if header.position.step:
                header = replace(header, card=model_card)
            else:
                # Before its first step, a model has seen only what the one before it saw.
                model_card = replace(header.card, asymmetry=model_card.asymmetry)
        except OcularshardsError as error:
            log.warning("%s The model lacks the record of its photos until a later save.", error)
        model_card = replace(model_card, step=header.position.step)
        buffer = io.BytesIO()
        torch.save({"header": encode(header).decode(), "state": state}, buffer)
        # A kill may fall between the two files. A run's first model must not be there without a checkpoint, where it
        # would look like someone else's. After that, no checkpoint may know of a model that is not there.
        if with_model and header.position.step:
            self._write_model(model_card, state)
        publish(self._folder / CHECKPOINT, buffer.getvalue())
        if with_model and not header.position.step:
            self._write_model(model_card, state)

    def _write_model(self, card: Card, state: dict[str, Any]) -> None:
        tensors = state["tensors"]
        weights = {name.removeprefix("model."): tensors[name] for name in tensors if name.startswith("model.")}
        save_model(self._folder / MODEL, card, weights)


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
    if not header.position.step:
        given["recipe"] = options.recipe or default_recipe(header.config.net)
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


class Stopwatch:
    """The time of a stretch of steps, and how much of it went on waiting for data.

    On a GPU the host runs ahead and its waits cost nothing, so the waits are timed on the GPU, with events.
    """

    def __init__(self, device: torch.device):
        self._gpu = device.type == "cuda"
        self._marks: list[Any] = []
        self._started = time.perf_counter()

    def mark(self) -> None:
        """Note the time. Call this before and after each read."""
        if not self._gpu:
            self._marks.append(time.perf_counter())
            return
        self._marks.append(torch.cuda.Event(enable_timing=True))
        self._marks[-1].record()

    def read(self) -> tuple[float, float]:
        """Return the seconds in all, and those of waiting. Call this once the device has finished."""
        waits = zip(self._marks[::2], self._marks[1::2], strict=True)
        waited = sum(start.elapsed_time(end) / 1000 if self._gpu else end - start for start, end in waits)
        return time.perf_counter() - self._started, waited


class Metrics:
    """A run's log, which goes on from `step`. Rows of later steps, which no checkpoint kept, are dropped."""

    def __init__(self, folder: Path, step: int):
        self._folder = folder
        self.rows: list[Row] = []
        for line in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else []:
            # A kill can cut the last line.
            with suppress(ValueError):
                self.rows.append(json.loads(line))
        self.rows = [row for row in self.rows if row["step"] <= step]
        self._rewrite()
        self._events = EventFileWriter(str(folder / "tensorboard"), flush_secs=10)
        self._events.add_event(
            Event(wall_time=time.time(), step=step + 1, session_log=SessionLog(status=SessionLog.START))
        )

    def add(self, row: Row) -> None:
        self.rows.append(row)
        with (self._folder / METRICS).open("a") as file:
            file.write(json.dumps(row) + "\n")
        self._log(row["step"], row)

    def amend(self, values: Row) -> None:
        """Add a validation's results to the row of its step."""
        if self.rows and values:
            self.rows[-1] |= values
            self._rewrite()
            self._log(self.rows[-1]["step"], values)

    def close(self) -> None:
        self._events.close()

    def _rewrite(self) -> None:
        publish(self._folder / METRICS, "".join(json.dumps(row) + "\n" for row in self.rows).encode())

    def _log(self, step: int, values: Row) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items() if name != "step"]
        self._events.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))

    def plot(self, margin_warmup_epochs: float) -> None:
        # Only the leader pays for importing matplotlib.
        from ocularshards.training.curves import curves

        with publishing(self._folder / CURVES) as partial:
            curves(self.rows, margin_warmup_epochs).savefig(partial, format="png")
