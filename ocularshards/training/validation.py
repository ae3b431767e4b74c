"""The end of an epoch: the loss on the held-out faces, and the EER on another set."""

import json
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from ocularshards.evaluation.monitoring import eer_monitor
from ocularshards.loading.loader import SequentialLoader
from ocularshards.options import Decoder
from ocularshards.shards.shardset import ShardSet
from ocularshards.training.ranks import Ranks
from ocularshards.training.split import Part
from ocularshards.training.step import Step
from ocularshards.training.supervision import Supervisor


class Validation:
    """Each crop counts exactly once, on whichever rank it falls to."""

    def __init__(
        self, step: Step, ranks: Ranks, shards: ShardSet, part: Part, decoder: Decoder, watched: ShardSet | None
    ):
        self._step, self._ranks, self._watched = step, ranks, watched is not None
        mine = slice(ranks.rank, None, ranks.size)
        self._crops = len(part.rows[mine])
        self._batches = SequentialLoader(
            shards, part.rows[mine], part.classes[mine], len(step.labels), ranks.device, decoder
        )
        self._eer: Callable[[Callable[[], None]], float] | None = None
        if watched is not None and ranks.leads:
            self._eer = eer_monitor(step.model, watched, ranks.device)

    def run(self, supervisor: Supervisor) -> dict[str, float] | None:
        """None where a signal came first. The model is left in training mode."""

        def alive() -> None:
            supervisor.beat()
            if supervisor.signal:
                raise InterruptedError

        task, device = self._step.task, self._ranks.device
        # The ranks' batch-norm statistics differ. The leader's are the ones that are saved.
        self._ranks.take_leaders(task.buffers())
        sums: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=device))
        results: dict[str, float] = {}
        interrupted = False
        task.eval()
        try:
            with torch.no_grad(), torch.autocast(device.type, self._step.dtype, device.type == "cuda"):
                for images, labels in self._batches:
                    for name, mean in task(images, labels).items():
                        sums[name] += mean.double() * len(labels)
                    alive()
            if self._eer is not None:
                results["eer"] = self._eer(alive)
            elif self._watched:
                # The leader's own watchdog times that.
                supervisor.rest()
        except InterruptedError:
            interrupted = True
        task.train()
        crops, stopping = self._ranks.total(self._crops, interrupted)
        if stopping:
            return None
        if crops:
            # By name, because a rank without crops does not know what the objective gives.
            parts = self._ranks.gather(json.dumps({name: total.item() for name, total in sums.items()}))
            for part in map(json.loads, parts):
                for name, total in part.items():
                    results[f"val_{name}"] = results.get(f"val_{name}", 0) + total / crops
            results["val_crops"] = int(crops)
        return results
