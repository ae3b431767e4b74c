"""The training loop."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM

import numpy as np
import torch
from msgspec.structs import replace

from ocularshards.errors import OcularshardsError
from ocularshards.loading.loader import Loader
from ocularshards.options import TrainOptions
from ocularshards.progress import Progress, log
from ocularshards.training.checkpoints import Header, Saver
from ocularshards.training.metrics import Metrics, Row, Stopwatch
from ocularshards.training.ranks import Ranks
from ocularshards.training.schedule import Position, Schedule
from ocularshards.training.step import Step
from ocularshards.training.supervision import Stopped, Supervisor
from ocularshards.training.validation import Validation

# The host meets the device and the other ranks this often, to log, to notice trouble and to hear signals.
_SYNC_SECONDS = 2.0
_PLOT_SECONDS = 600


@dataclass(slots=True)
class Loop:
    folder: Path
    header: Header
    options: TrainOptions
    ranks: Ranks
    schedule: Schedule
    step: Step
    loader: Loader
    validation: Validation
    supervisor: Supervisor
    saver: Saver
    # The leader's alone.
    metrics: Metrics | None
    _saved_at: float = 0.0
    _plotted_at: float = 0.0

    def run(self) -> Position:
        position, per_epoch = self.header.position, self.schedule.steps_per_epoch
        limit = self.schedule.last_step
        if self.options.max_steps is not None:
            limit = min(limit, self.options.max_steps)
        self._saved_at = self._plotted_at = time.monotonic()
        saved, steps_per_sync, signal = position, 1, 0
        if not position.step:
            self._save(position)
        with Progress("Training", limit, "steps", done=position.step) as progress:
            while not self.schedule.finished(position) and not signal:
                if position.step == (position.closed_epochs + 1) * per_epoch:
                    position, signal = self._close_epoch(position)
                    saved = saved if signal else position
                elif position.step >= limit:
                    break
                else:
                    steps = min(steps_per_sync, limit - position.step, per_epoch - position.step % per_epoch)
                    row, signal, checkpoint_due = self._take_steps(position, steps)
                    position = replace(position, step=position.step + steps)
                    # Every rank has the same row, and so takes the same number.
                    steps_per_second = row["images_per_second"] / self.schedule.batch_size
                    steps_per_sync = max(1, min(8 * steps_per_sync, int(_SYNC_SECONDS * steps_per_second)))
                    progress.advance(steps, _describe(row))
                    if checkpoint_due:
                        self._save(position)
                        saved = position
        if position != saved:
            self._save(position)
        self.saver.wait()
        # No rank leaves before the checkpoint is whole: torchrun would end the leader.
        self.ranks.total(0)
        if signal:
            raise Stopped(signal, position.step)
        if self.metrics:
            self.metrics.plot()
        return position

    def _take_steps(self, position: Position, steps: int) -> tuple[Row, int, bool]:
        """Take some steps without waiting for the device. Returns their row, any signal, and whether to save."""
        step, stopwatch, rate = self.step, Stopwatch(self.ranks.device), 0.0
        for number in range(position.step, position.step + steps):
            stopwatch.mark()
            self.loader.read_into(step.images, step.labels)
            stopwatch.mark()
            self._seed(number)
            rate = self.schedule.rate(number, position.rate_index)
            step.task.set_margin_strength(self.schedule.margin_strength(number))
            step(rate)
        loss = step.loss_sum.item() / steps
        step.loss_sum.zero_()
        due = time.monotonic() - self._saved_at >= 60 * self.options.checkpoint_minutes
        # Read once: a signal that comes after the ranks have agreed waits for their next meeting.
        signal = self.supervisor.signal
        loss, seconds, waited, due_ranks, signalled = self.ranks.total(loss, *stopwatch.read(), due, signal)
        self.supervisor.beat()
        end = position.step + steps
        if not math.isfinite(loss):
            raise self._diverged(f"The loss is {loss}", end)
        row = {
            "step": end,
            "epoch": round(end / self.schedule.steps_per_epoch, 4),
            "loss": loss / self.ranks.size,
            "lr": rate,
            "images_per_second": round(steps * self.schedule.batch_size * self.ranks.size / seconds, 2),
            "data_wait": round(waited / seconds, 4),
        }
        if self.metrics:
            self.metrics.add(row)
        return row, (signal or SIGTERM) if signalled else 0, due_ranks > 0

    def _seed(self, number: int) -> None:
        """Dropout follows from the step too, so that a resumed run has no random state to restore."""
        device = self.ranks.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(
            int(np.random.SeedSequence([self.header.config.seed, number, 3, self.ranks.rank]).generate_state(1)[0])
        )

    def _close_epoch(self, position: Position) -> tuple[Position, int]:
        """Validate and save. A signal cuts that short, and leaves it to the run that goes on."""
        results = self.validation.run(self.supervisor)
        if results is None:
            return position, self.supervisor.signal or SIGTERM
        position, best = replace(position, closed_epochs=position.closed_epochs + 1), False
        if "val_loss" in results:
            if not math.isfinite(results["val_loss"]):
                raise self._diverged(f"The validation loss is {results['val_loss']}", position.step)
            before, position = position, self.schedule.validated(position, results["val_loss"])
            best = position.best_loss != before.best_loss
        if self.metrics:
            self.metrics.amend(results)
            names = {"val_loss": "validation loss {:.3f}", "val_accuracy": "accuracy {:.1f}%", "eer": "EER {:.2f}%"}
            facts = [layout.format(results[name]) for name, layout in names.items() if name in results]
            last = [_describe(row) for row in self.metrics.rows[-1:]]
            log.info("%s%s", ", ".join(last + facts), " (best)" if best else "")
            if time.monotonic() - self._plotted_at > _PLOT_SECONDS:
                self.metrics.plot()
                self._plotted_at = time.monotonic()
        self._save(position, best=best)
        return position, 0

    def _save(self, position: Position, *, best: bool = False) -> None:
        self._saved_at = time.monotonic()
        if difference := self.ranks.disagreement(self.step.task):
            raise OcularshardsError(
                f"The ranks' weights have come apart by step {position.step:,}: {difference}. A GPU or the network may "
                f"be faulty. The checkpoint in {self.folder} is from before that, and the same command goes on from it."
            )
        if position.step > self.header.position.step:
            # The run gets ahead on this route, so a later hang is more likely a lost node's doing.
            self.supervisor.note_hang = None
        if self.ranks.leads:
            state = self.step.state()
            # The loss shows what a step did to the weights only a step later.
            if not all(np.isfinite(tensor.numpy()).all() for tensor in state["tensors"].values()):
                raise self._diverged("A weight is not finite", position.step)
            self.saver.save(
                replace(self.header, position=position), state, with_model=best or position.best_loss is None
            )
        self.supervisor.beat()

    def _diverged(self, sign: str, step: int) -> OcularshardsError:
        return OcularshardsError(
            f"{sign} at step {step:,}: training has diverged. Try a lower rate. "
            f"The checkpoint in {self.folder} is from before that."
        )


def _describe(row: Row) -> str:
    return (
        f"epoch {row['epoch']:.2f}, loss {row['loss']:.3f}, lr {row['lr']:.2g}, "
        f"{row['images_per_second']:,.0f} crops/s, data wait {row['data_wait']:.1%}"
    )
