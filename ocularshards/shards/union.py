"""Several sets as one, for training."""

import os
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath
from ocularshards.shards.layout import Layout
from ocularshards.shards.shardset import ShardSet

Data = ShardSet | StrPath | Sequence[ShardSet | StrPath]


class SetUnion:
    """The rows of one or more sets, one after another. Sets of one name share their identities, and no others do."""

    def __init__(self, sets: Sequence[ShardSet]):
        if not sets:
            raise OcularshardsError("Name at least one set.")
        self.sets = list(sets)
        self.name = " and ".join(each.name for each in sets)
        # A set of single eyes has no eye spacing of its own.
        self.geometry = min(sets, key=lambda each: each.manifest.has_single_eyes).manifest.options.geometry
        for at, each in enumerate(sets):
            self._check(each, sets[:at])

    @classmethod
    def of(cls, data: Data | SetUnion, cache: StrPath | None = None, cache_limit: float | None = None) -> SetUnion:
        if isinstance(data, SetUnion):
            return data
        parts = [data] if isinstance(data, ShardSet | str | os.PathLike) else data
        return cls([part if isinstance(part, ShardSet) else ShardSet(part, cache, cache_limit) for part in parts])

    def __len__(self) -> int:
        return sum(map(len, self.sets))

    @property
    def checksum(self) -> str:
        return "+".join(each.manifest.checksum for each in self.sets)

    @cached_property
    def layout(self) -> Layout:
        return self.sets[0].layout if len(self.sets) == 1 else Layout([each.store for each in self.sets])

    @cached_property
    def identities(self) -> dict[int, tuple[str, str]]:
        """For each label that has crops, its set's `Manifest.people` and its name there."""
        first, *others = self.sets
        labels = {(first.manifest.people, name): label for label, name in first.identities.items()}
        next_label = first.manifest.counts.classes
        for each in others:
            for name in each.identities.values():
                if labels.setdefault((each.manifest.people, name), next_label) == next_label:
                    next_label += 1
        return {label: identity for identity, label in labels.items()}

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        if len(self.sets) == 1:
            return self.sets[0].labels
        labels, parts = {identity: label for label, identity in self.identities.items()}, []
        for each in self.sets:
            renumbered = np.zeros(each.manifest.counts.classes, np.int32)
            renumbered[list(each.identities)] = [
                labels[each.manifest.people, name] for name in each.identities.values()
            ]
            parts.append(renumbered[each.column("label")])
        return np.concatenate(parts)

    def photo_checksums(self) -> NDArray[np.uint64]:
        return np.concatenate([each.photo_checksums() for each in self.sets])

    def _check(self, shards: ShardSet, earlier: Sequence[ShardSet]) -> None:
        for other in earlier:
            if other.manifest.checksum == shards.manifest.checksum:
                raise OcularshardsError(f"{other.name} and {shards.name} are the same set. Name it once.")
        for key in ("crop", "size") if shards.manifest.has_single_eyes else ("crop", "size", "eye_spacing"):
            own, common = getattr(shards.manifest.options, key), getattr(self.geometry, key)
            if own != common:
                raise OcularshardsError(
                    f"{self.name} must be cut alike to train together, but {shards.name} was built with "
                    f"--{key.replace('_', '-')} {own}, and another with {common}."
                )
