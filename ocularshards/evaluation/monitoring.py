"""A model's EER while it trains."""

from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace

from ocularshards.evaluation import protocols
from ocularshards.evaluation.metrics import Roc, sorted_scores
from ocularshards.evaluation.trials import rows_needed, scorable, score_trials
from ocularshards.evaluation.warnings import mismatches, seen_before
from ocularshards.inference.compatibility import mirroring
from ocularshards.inference.torch_describer import TorchDescriber
from ocularshards.models.model import Model
from ocularshards.options import EvaluateOptions
from ocularshards.progress import log
from ocularshards.shards.shardset import ShardSet


def eer_monitor(model: Model, shards: ShardSet, device: torch.device) -> Callable[[Callable[[], None]], float]:
    """A function that gives the cosine EER in percent, under the set's own protocol, and calls `alive` as it goes."""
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
        scores = score_trials(part, rows, descriptors, ["cosine"], str(device))["cosine"]
        return 100 * Roc.of_sorted(*sorted_scores(scores, part.genuine)).eer

    return measure
