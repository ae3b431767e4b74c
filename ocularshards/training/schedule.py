"""The learning rate and the margin as pure functions of a run's position."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from ocularshards.records import Record
from ocularshards.training.recipe import Recipe


class Position(Record, frozen=True):
    """All that a run knows besides its tensors."""

    step: int = 0
    # The last epoch whose end has been dealt with: validated, and its model kept if it was the best.
    closed_epochs: int = 0
    best_loss: float | None = None
    stalls: int = 0
    rate_index: int = 0


@dataclass(frozen=True, slots=True)
class Schedule:
    recipe: Recipe
    batch_size: int
    steps_per_epoch: int
    # Whether the batch was made smaller than the default to fit a GPU. One that the user chose keeps the recipe's rate.
    shrunk: bool = False

    @property
    def last_step(self) -> int:
        return self.recipe.epochs * self.steps_per_epoch

    @property
    def rate_factor(self) -> float:
        """The recipe's rates follow the batch: in proportion for SGD, and by the root for AdamW."""
        growth = max(0.0 if self.shrunk else 1.0, self.batch_size / self.recipe.batch_size)
        return growth if self.recipe.optimizer.kind == "sgd" else math.sqrt(growth)

    def rate(self, step: int, rate_index: int) -> float:
        """A batch larger than the recipe's gets a larger rate, which is warmed up for at least an epoch."""
        spec = self.recipe.schedule
        rate = spec.rates[rate_index] * self.rate_factor
        warmup_epochs = max(spec.warmup_epochs, 1) if self.rate_factor > 1 else spec.warmup_epochs
        warmup = warmup_epochs * self.steps_per_epoch
        if step + 1 < warmup:
            return rate * (step + 1) / warmup
        if spec.kind == "cosine":
            return rate * (1 + math.cos(math.pi * max(0, step - warmup) / max(1, self.last_step - warmup))) / 2
        return rate

    def margin_strength(self, step: int) -> float:
        return min(1.0, (step + 1) / max(1, self.recipe.margin_warmup_epochs * self.steps_per_epoch))

    def validated(self, position: Position, loss: float) -> Position:
        if position.best_loss is None or loss < position.best_loss:
            return replace(position, best_loss=loss, stalls=0)
        if self.recipe.schedule.kind == "plateau" and position.stalls + 1 >= self.recipe.schedule.patience:
            return replace(position, stalls=0, rate_index=position.rate_index + 1)
        return replace(position, stalls=position.stalls + 1)

    def finished(self, position: Position) -> bool:
        return position.closed_epochs >= self.recipe.epochs or position.rate_index >= len(self.recipe.schedule.rates)
