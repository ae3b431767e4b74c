"""Making a step whose batch fits the GPUs' memory. All ranks run out together, and so agree on the batch."""

import gc
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ocularshards.errors import OcularshardsError
from ocularshards.loading.loader import empty_batch
from ocularshards.loading.order import Order
from ocularshards.options import TrainOptions
from ocularshards.progress import log
from ocularshards.training.ranks import LackOfMemory, Ranks
from ocularshards.training.recipe import OptimizerSpec
from ocularshards.training.routes import Route, RouteNotes
from ocularshards.training.speedups import Choice, candidate_routes, speed_up
from ocularshards.training.step import Step
from ocularshards.training.task import Task

# A default batch shrinks to no fewer crops a rank than this, which batch norm needs.
_LEAST_DEFAULT_SHARE = 8
# The largest batch that fits is found to within one part in so many. Each try may compile anew.
_PRECISION = 16


class Fitted(NamedTuple):
    """A step on its route, and its batch over all ranks."""

    step: Step
    choice: Choice
    batch_size: int


@dataclass(frozen=True, slots=True)
class Fitting:
    """What a step is made of, but for its batch. The task's weights stay as they are."""

    task: Task
    optimizer: OptimizerSpec
    options: TrainOptions
    ranks: Ranks
    notes: RouteNotes | None = None

    def fit(self, batch_size: int, *, is_new: bool = True) -> Fitted:
        """Return the step for `batch_size`, which is halved until it fits if it is a new run's default.

        Any other batch that does not fit is refused, with the largest that does.
        """
        fitting, too_large, least = batch_size, batch_size, 2 * self.ranks.size
        while (fitted := self._try(fitting)) is None:
            if fitting <= least:
                raise OcularshardsError(
                    f"Not even a batch of {least} fits the GPU's memory. See whether another job holds the card "
                    "(nvidia-smi lists them), or choose a smaller --net."
                )
            fitting, too_large = max(least, fitting // 2), fitting
        may_shrink = is_new and self.options.batch_size is None
        if fitting == batch_size or (may_shrink and fitting >= _LEAST_DEFAULT_SHARE * self.ranks.size):
            return fitted
        fitted.step.take(Route())
        del fitted
        largest = f"The largest that fits is --batch-size {self._largest(fitting, too_large)}"
        if is_new:
            raise OcularshardsError(f"A batch of {batch_size} does not fit the GPU's memory. {largest}.")
        raise OcularshardsError(
            f"This run keeps its batch of {batch_size}, which does not fit the GPU's memory. Go on with more or larger "
            f"GPUs. {largest}, for a new run in another --out."
        )

    def _largest(self, fitting: int, too_large: int) -> int:
        log.info("Looking for the largest batch that fits.")
        while too_large - fitting > max(1, fitting // _PRECISION):
            middle = (fitting + too_large) // 2
            if fitted := self._try(middle):
                fitted.step.take(Route())
                fitting, fitted = middle, None
            else:
                too_large = middle
        return fitting

    def _try(self, batch_size: int) -> Fitted | None:
        """Return None where some rank runs out of memory."""
        ranks = self.ranks
        share = len(Order(batch_size, batch_size, 0).share(ranks.rank, ranks.size))
        if ranks.device.type == "cuda":
            # An earlier try leaves its memory behind, and counts toward torch's limit on compiling one function anew.
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
        try:
            with ranks.sharing_lack_of_memory():
                buffers = empty_batch(share, self.task.model.card.geometry.size, ranks.device)
                step = Step(self.task.to(ranks.device), self.optimizer, *buffers, share * ranks.size / batch_size)
            routes = candidate_routes(self.options, step, ranks)
            return Fitted(step, speed_up(step, routes, ranks, self.options.timeout, self.notes), batch_size)
        except LackOfMemory:
            log.info("A batch of %d runs out of memory.", batch_size)
            return None
