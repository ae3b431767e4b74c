"""Checkpoints and models, written beside the training rather than in its way."""

import io
import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from ocularshards.errors import OcularshardsError
from ocularshards.files import publish
from ocularshards.models.card import Card
from ocularshards.models.files import MODEL
from ocularshards.models.storage import save_model
from ocularshards.progress import log
from ocularshards.records import Record, decode, encode
from ocularshards.training.run_config import RunConfig
from ocularshards.training.schedule import Position

FORMAT_VERSION = 2
CHECKPOINT = "checkpoint.pt"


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
    """Writes one state at a time in a thread. A file is replaced only once the new one is whole.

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
        """Raises what the last write raised."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, header: Header, state: dict[str, Any], with_model: bool) -> None:
        model_card = replace(header.card, photos=None)
        try:
            model_card = self._completed_card()
            header = replace(header, card=model_card)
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
