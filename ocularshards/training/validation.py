"""The end of an epoch: the loss on the held-out faces, and the EER on another set."""

from collections.abc import Callable

import torch
from torch.nn import functional

from ocularshards.evaluation.monitoring import eer_monitor
from ocularshards.loading.loader import Sweep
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
        self._batches = Sweep(shards, part.rows[mine], part.classes[mine], len(step.labels), ranks.device, decoder)
        self._eer: Callable[[Callable[[], None]], float] | None = None
        if watched is not None and ranks.leads:
            self._eer = eer_monitor(step.model, watched, ranks.device)

    def run(self, supervisor: Supervisor) -> dict[str, float] | None:
        """None where a signal came first. The model is left in training mode."""

        def alive() -> None:
            supervisor.beat()
            if supervisor.signal:
                raise InterruptedError

        model, device = self._step.model, self._ranks.device
        # The ranks' batch-norm statistics differ. The leader's are the ones that are saved.
        self._ranks.take_leaders(model.buffers())
        sums, results, interrupted = torch.zeros(3, dtype=torch.float64, device=device), {}, False
        model.eval()
        try:
            with torch.no_grad(), torch.autocast(device.type, self._step.dtype, device.type == "cuda"):
                for images, labels in self._batches:
                    logits = model.head(model.backbone(images), labels).float()
                    sums[0] += functional.cross_entropy(logits, labels, reduction="sum")
                    sums[1] += (logits.argmax(1) == labels).sum()
                    sums[2] += len(labels)
                    alive()
            if self._eer is not None:
                results["eer"] = self._eer(alive)
            elif self._watched:
                # The leader's own watchdog times that.
                supervisor.rest()
        except InterruptedError:
            interrupted = True
        model.train()
        loss, correct, count, stopping = self._ranks.total(*sums.tolist(), interrupted)
        if count:
            results |= {"val_loss": loss / count, "val_accuracy": 100 * correct / count, "val_crops": int(count)}
        return None if stopping else results
