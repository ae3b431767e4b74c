"""What a run trains on: its sets, which of their crops, and with which labels."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ocularshards.files import StrPath
from ocularshards.options import TrainOptions
from ocularshards.progress import log
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.union import SetUnion
from ocularshards.training.objectives.teacher import UNLABELLED, read_targets
from ocularshards.training.run_config import RunConfig
from ocularshards.training.split import Part, Split, split


class TrainingData:
    def __init__(self, data: Sequence[StrPath], options: TrainOptions):
        def opened(names: Sequence[StrPath]) -> list[ShardSet]:
            """In the order of their content, so that the order of the options changes nothing."""
            sets = [ShardSet(name, options.cache, options.cache_limit) for name in names]
            return sorted(sets, key=lambda each: (each.manifest.people, each.manifest.checksum))

        self._teachers = options.teachers
        self.labelled = SetUnion(opened(data))
        self.unlabelled = opened(options.unlabelled)
        # The labelled sets come first, so their rows are the same in both.
        self.sets = SetUnion([*self.labelled.sets, *self.unlabelled]) if self.unlabelled else self.labelled
        self.eval_set = None if options.eval_data is None else opened([options.eval_data])[0]

    def parts(self, config: RunConfig, device: torch.device) -> tuple[Split, Tensor | None]:
        """With the labels that the loader gives, and the teacher's table."""
        parts = split(self.labelled, config)
        if shared := sum(len(each.identities) for each in self.labelled.sets) - len(self.labelled.identities):
            log.info("%s identities are in more than one set of the same name, and count once.", f"{shared:,}")
        if not self._teachers:
            return parts, None
        targets, first = read_targets(self._teachers, self.sets, device), len(self.labelled)
        if lacking := np.count_nonzero(targets.rows[parts.train.rows] == 0):
            log.warning("The teacher has no descriptor for %s of the training crops.", f"{lacking:,}")
        excluded = set(config.excluded)
        left_out = [label for label, identity in self.sets.identities.items() if identity in excluded]
        is_used = (targets.rows[first:] != 0) & ~np.isin(self.sets.labels[first:], left_out)
        others = first + np.flatnonzero(is_used).astype(np.int32)
        rows = np.append(parts.train.rows, others)
        train = Part(rows, targets.packed(rows, np.append(parts.train.classes, np.full(len(others), UNLABELLED))))
        validation = Part(parts.validation.rows, targets.packed(parts.validation.rows, parts.validation.classes))
        return Split(parts.identities, train, validation, targets.model, self._people(others)), targets.table

    def _people(self, rows: NDArray[np.integer]) -> dict[str, list[str]]:
        """Return the identities of unlabelled crops by data set, but for sets in which each photo is its own."""
        named = {each.manifest.people for each in self.unlabelled if len(each.identities) < each.manifest.counts.faces}
        people: dict[str, list[str]] = {name: [] for name in named}
        for label in np.unique(self.sets.labels[rows]).tolist() if named else ():
            name, identity = self.sets.identities[label]
            people.get(name, []).append(identity)
        return people
