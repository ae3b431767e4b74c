"""The training loop."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from ocularshards.base.progress import Progress, log
from ocularshards.errors import OcularshardsError
from ocularshards.loading.loader import Loader
from ocularshards.options import TrainOptions
from ocularshards.training.ranks import Ranks, Stopped, Supervisor
from ocularshards.training.recipe import Position, Schedule
from ocularshards.training.records import Header, Metrics, Row, Saver, Stopwatch
from ocularshards.training.step.step import Step
from ocularshards.training.validation import Validation

# The host meets the device and the other ranks this often, to log, to notice trouble and to hear signals.
_SYNC_SECONDS = 2.0
_PLOT_SECONDS = 600


@dataclass(frozen=True, slots=True)
class _Taken:
    """What came of some steps. It is the same on all ranks."""

    steps: int
    row: Row | None = None
    checkpoint_due: bool = False
    must_end: bool = False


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
    # These two are the leader's alone.
    saver: Saver | None
    metrics: Metrics | None
    _saved_at: float = 0.0
    _plotted_at: float = 0.0

    def run(self) -> Position:
        position, per_epoch = self.header.position, self.schedule.steps_per_epoch
        limit = self.schedule.last_step
        if self.options.max_steps is not None:
            limit = min(limit, self.options.max_steps)
        self._saved_at = self._plotted_at = time.monotonic()
        saved, steps_per_sync, ending = position, 1, None
        if not position.step:
            self._save(position)
        with Progress("Training", limit, "steps", done=position.step) as progress:
            while not self.schedule.finished(position) and ending is None:
                if position.step == (position.closed_epochs + 1) * per_epoch:
                    if closed := self._close_epoch(position):
                        saved = position = closed
                    else:
                        ending = self._ending(position)
                elif position.step >= limit:
                    break
                else:
                    steps = min(steps_per_sync, limit - position.step, per_epoch - position.step % per_epoch)
                    taken = self._take_steps(position, steps)
                    position = replace(position, step=position.step + taken.steps)
                    if taken.row:
                        # Every rank has the same row, and so takes the same number.
                        steps_per_second = taken.row["images_per_second"] / self.schedule.batch_size
                        steps_per_sync = max(1, min(8 * steps_per_sync, int(_SYNC_SECONDS * steps_per_second)))
                        progress.advance(steps, _describe(taken.row))
                    if taken.must_end:
                        ending = self._ending(position)
                    elif taken.checkpoint_due:
                        self._save(position)
                        saved = position
        if position != saved:
            self._save(position)
        if self.saver:
            self.saver.wait()
        # No rank leaves before the checkpoint is whole: torchrun would end the leader.
        self.ranks.total(0)
        if ending:
            raise ending
        self._plot()
        return position

    def _plot(self) -> None:
        if self.metrics:
            self.metrics.plot(self.header.config.recipe.margin_warmup_epochs if self.step.task.has_margin else 0)
        self._plotted_at = time.monotonic()

    def _take_steps(self, position: Position, steps: int) -> _Taken:
        """Take some steps without waiting for the device, and then meet the other ranks."""
        step, supervisor, stopwatch, rate = self.step, self.supervisor, Stopwatch(self.ranks.device), 0.0
        if self.ranks.joined:
            step.remember()
        for number in range(position.step, position.step + steps):
            stopwatch.mark()
            if supervisor.failure is None:
                try:
                    self.loader.read_into(step.images, step.labels)
                    # Other ranks may have run ahead on their hosts, and their watchdogs count from the last meeting.
                    if not self.ranks.joined:
                        supervisor.beat()
                except OcularshardsError as error:
                    supervisor.failure = str(error)
                    if not self.ranks.joined:
                        return _Taken(number - position.step, must_end=True)
            # A rank without data goes on with its last batch, because the others wait for it. All then roll back.
            stopwatch.mark()
            self._seed(number)
            rate = self.schedule.rate(number, position.rate_index)
            step.task.set_margin_strength(self.schedule.margin_strength(number))
            step(rate)
        loss, accuracy_sums = step.loss_sum.item() / steps, step.accuracy_sums.tolist()
        step.zero_sums()
        due = time.monotonic() - self._saved_at >= 60 * self.options.checkpoint_minutes
        loss, accuracy_sum, accuracies, seconds, waited, due_ranks, signalled, failed = self.ranks.total(
            loss, *accuracy_sums, *stopwatch.read(), due, supervisor.signal, supervisor.failure is not None
        )
        supervisor.beat()
        if failed:
            step.roll_back()
            return _Taken(0, must_end=True)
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
        if accuracies:
            row["accuracy"] = round(accuracy_sum / accuracies, 4)
        if self.metrics:
            self.metrics.add(row)
        return _Taken(steps, row, checkpoint_due=due_ranks > 0, must_end=signalled > 0)

    def _ending(self, position: Position) -> OcularshardsError:
        """Return why the ranks have agreed to end early: the signal that one got, or why one could not read."""
        self.supervisor.beat()
        if signalled := self.ranks.first_of(str(self.supervisor.signal or "")):
            return Stopped(int(signalled[1]), position.step)
        _, failure = self.ranks.first_of(self.supervisor.failure) or (0, "")
        return OcularshardsError(f"{failure} The run is saved at step {position.step:,}, and goes on from there.")

    def _seed(self, number: int) -> None:
        """Seed dropout from the step, so that a resumed run has no random state to restore."""
        device = self.ranks.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(
            int(np.random.SeedSequence([self.header.config.seed, number, 3, self.ranks.rank]).generate_state(1)[0])
        )

    def _close_epoch(self, position: Position) -> Position | None:
        """Validate and save. Return None where that was cut short, and is left to the run that goes on."""
        results = self.validation.run(self.supervisor)
        if results is None:
            return None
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
                self._plot()
        self._save(position, best=best)
        return position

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
        if self.saver:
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
    accuracy = f"accuracy {row['accuracy']:.1f}%, " if "accuracy" in row else ""
    return (
        f"epoch {row['epoch']:.2f}, loss {row['loss']:.3f}, {accuracy}lr {row['lr']:.2g}, "
        f"{row['images_per_second']:,.0f} crops/s, data wait {row['data_wait']:.1%}"
    )
