"""Several sets as one, for training."""

import os
from collections.abc import Sequence
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath
from ocularshards.identities import name_key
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
    def _numbering(self) -> tuple[dict[int, tuple[str, str]], list[dict[int, int]]]:
        """Return the identity of each label, and for each set the label that each of its own becomes."""
        first, *others = self.sets
        identities = {label: (first.manifest.people, name) for label, name in first.identities.items()}
        renumbered, unused = [{label: label for label in identities}], count(first.manifest.counts.classes)
        for each in others:
            # An earlier set may spell a name otherwise. The same spelling comes first.
            earlier = {name: label for label, (people, name) in identities.items() if people == each.manifest.people}
            by_key = {name_key(name): label for name, label in earlier.items()}
            renumbered.append({})
            for own, name in each.identities.items():
                label = earlier.get(name, by_key.get(name_key(name)))
                renumbered[-1][own] = label = next(unused) if label is None else label
                identities.setdefault(label, (each.manifest.people, name))
        return identities, renumbered

    @property
    def identities(self) -> dict[int, tuple[str, str]]:
        """Return the data set and the name of each label that has crops."""
        return self._numbering[0]

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        if len(self.sets) == 1:
            return self.sets[0].labels
        parts = []
        for each, labels in zip(self.sets, self._numbering[1], strict=True):
            renumbered = np.zeros(each.manifest.counts.classes, np.int32)
            renumbered[list(labels)] = list(labels.values())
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
