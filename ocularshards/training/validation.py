"""The end of an epoch: the loss on the held-out faces, and the EER on another set."""

import json
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation import protocols
from ocularshards.evaluation.candidates import mismatches, seen_before
from ocularshards.evaluation.statistics import eer_of
from ocularshards.evaluation.trials import cosines_of, rows_needed, scorable
from ocularshards.inference.provenance import mirroring
from ocularshards.inference.torch import TorchDescriber
from ocularshards.loading.batches import WHOLE_SET
from ocularshards.loading.loader import Loader, SequentialLoader
from ocularshards.models.model import Model
from ocularshards.options import Decoder, EvaluateOptions
from ocularshards.shards.shardset import ShardSet
from ocularshards.training.data import Part
from ocularshards.training.ranks import Ranks, Supervisor
from ocularshards.training.step.step import Step


class Validation:
    """A run's validation. It counts each crop once, on the rank that has trained on its block and has it at hand."""

    def __init__(
        self, step: Step, ranks: Ranks, loader: Loader, part: Part, decoder: Decoder, eval_set: ShardSet | None
    ):
        self._step, self._ranks, self._has_eval_set = step, ranks, eval_set is not None
        self._loader, self._part, self._decoder = loader, part, decoder
        self._batches: SequentialLoader | None = None
        self._eer: Callable[[Callable[[], None]], float] | None = None
        if eval_set is not None and ranks.leads:
            self._eer = eer_monitor(step.model, eval_set, ranks.device)

    def run(self, supervisor: Supervisor) -> dict[str, float] | None:
        """Return the results, or None after a signal or a failure to read. The model is left in training mode."""

        def alive() -> None:
            supervisor.beat()
            if supervisor.signal:
                raise InterruptedError

        task, device = self._step.task, self._ranks.device
        # The ranks' batch-norm statistics differ. The leader's are the ones that are saved.
        self._ranks.broadcast(task.buffers())
        sums: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=device))
        results: dict[str, float] = {}
        crops_here, interrupted = 0, False
        task.eval()
        try:
            with torch.no_grad(), torch.autocast(device.type, self._step.dtype, device.type == "cuda"):
                self._batches = self._batches or self._start_loading()
                for images, labels in self._batches:
                    crops_here += len(labels)
                    for name, mean in task(images, labels).items():
                        sums[name] += mean.double() * len(labels)
                    alive()
            if self._eer is not None:
                results["eer"] = self._eer(alive)
            elif self._has_eval_set:
                # The leader's own watchdog times that.
                supervisor.pause()
        except InterruptedError:
            interrupted = True
        except OcularshardsError as error:
            supervisor.failure, interrupted = str(error), True
        task.train()
        crops, stopping = self._ranks.total(crops_here, interrupted)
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

    def _start_loading(self) -> SequentialLoader:
        """Start the loader. This waits for the end of an epoch, so that validation fetches nothing early."""
        batches, rows = self._loader.batches, self._part.rows
        blocks = batches.sets.layout.blocks[rows]
        if batches.window == WHOLE_SET:
            mine = np.arange(self._ranks.rank, len(rows), self._ranks.size)
        else:
            epoch = (self._loader.step - 1) // len(batches)
            mine = np.flatnonzero(np.isin(blocks, batches.order.blocks_of(batches.share, epoch)))
        classes, batch_size = self._part.classes[mine], len(batches.share)
        return SequentialLoader(batches.sets, rows[mine], classes, batch_size, self._ranks.device, self._decoder)


def eer_monitor(model: Model, shards: ShardSet, device: torch.device) -> Callable[[Callable[[], None]], float]:
    """Return a function that gives the cosine EER in percent under the set's protocol, and calls `alive` meanwhile."""
    trials = protocols.choose(shards, EvaluateOptions(max_pairs=1_000_000)).trials
    trials = [
        part for part in trials if part.headline and (part.subset == "all" or part.fold == (model.card.fold or 1))
    ]
    part = scorable(trials[0], np.ones(len(shards), bool), shards)
    rows = rows_needed([part], len(shards))
    # The card is read as that of a model that has taken steps.
    name, card = "the model", replace(model.card, step=1)
    mirrored = mirroring(name, card, shards)
    for warning in [*seen_before(name, card, shards, rows), *mismatches(name, card, shards), mirrored]:
        if warning:
            log.warning("%s", warning)

    def measure(alive: Callable[[], None]) -> float:
        describer = TorchDescriber(model, device)
        descriptors = describer.describe_rows(shards, rows, lambda _: alive(), mirrored=mirrored is not None)
        scores = cosines_of(part, rows, descriptors, str(device))
        return eer_of(scores, part.genuine)

    return measure
