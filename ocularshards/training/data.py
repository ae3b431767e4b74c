"""What a run trains on: its sets, which of their crops, and their classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from ocularshards.base.files import StrPath
from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError
from ocularshards.options import TrainOptions
from ocularshards.shards.format import FOLDS, OPEN_WORLD
from ocularshards.shards.shardset import SetUnion, ShardSet
from ocularshards.training.config import RunConfig
from ocularshards.training.objectives import UNLABELLED, read_targets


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


Indices = NDArray[np.int32]
Mask = NDArray[np.bool_]
_UNUSED, _TRAIN, _VALIDATE = range(3)


@dataclass(frozen=True, slots=True)
class Part:
    rows: Indices
    classes: NDArray[np.integer]


@dataclass(frozen=True, slots=True)
class Split:
    # For each class, whose people it is of, and its identity's name there.
    identities: list[tuple[str, str]]
    train: Part
    validation: Part
    # The teacher's fingerprint, and by data set the people whose crops only the teacher's loss applies to.
    teacher: str | None = None
    unlabelled: dict[str, list[str]] = field(default_factory=dict)


class _Lists(NamedTuple):
    """Masks over the crops. Those of a set without folds may all be trained on, and some are held out by chance."""

    has_folds: Mask
    train: Mask
    validation: Mask


def split(sets: SetUnion, config: RunConfig) -> Split:
    """The eyes of a face stay together. The identities that are left are numbered from 0."""
    labels, starts = sets.labels, np.concatenate([_face_starts(each) for each in sets.sets])
    face_labels, face_of_crop = labels[starts], np.cumsum(starts, dtype=np.int32) - 1
    lists = _fold_lists(sets, config.fold)
    eligible = np.zeros(len(face_labels), bool)
    eligible[face_of_crop if lists is None else face_of_crop[lists.train]] = True
    chosen, faces, quotas = _choose_faces(sets, config, face_labels, np.flatnonzero(eligible))
    classes = np.full(max(sets.identities) + 1, -1, np.int32)
    classes[chosen] = np.arange(len(chosen))
    roles = np.full(len(face_labels), _UNUSED, np.int8)
    roles[faces] = _TRAIN
    # An identity's only face is never held out.
    candidates = faces[np.repeat(quotas, quotas) > 1]
    if lists is not None:
        candidates = candidates[~lists.has_folds[starts][candidates]]
    roles[held_out(candidates, config.recipe.validation)] = _VALIDATE
    crop_roles = roles[face_of_crop]
    training, validating = crop_roles == _TRAIN, crop_roles == _VALIDATE
    if lists is not None:
        training &= lists.train
        validating |= lists.validation & (classes[labels] >= 0)
    if config.recipe.validation and not validating.any():
        raise OcularshardsError(f"{sets.name} has no face to validate on: each identity has only one.")
    train, validation = (
        Part(np.flatnonzero(mask).astype(np.int32), classes[labels[mask]]) for mask in (training, validating)
    )
    return Split([sets.identities[label] for label in chosen.tolist()], train, validation)


def _face_starts(shards: ShardSet) -> Mask:
    """Which crops are a face's first. Those of one face are neighbours in the index."""
    faces = shards.column("face")
    return np.concatenate([[True], faces[1:] != faces[:-1]])


def _choose_faces(
    sets: SetUnion, config: RunConfig, face_labels: Indices, eligible: NDArray[np.integer]
) -> tuple[Indices, NDArray[np.integer], NDArray[np.integer]]:
    """The labels that are trained on, their faces by identity, and how many each has."""
    rng = np.random.default_rng([config.seed, 0, 2])
    # By identity, and in a random order within each.
    sort_keys = face_labels[eligible].astype(np.int64) << 31 | rng.integers(2**31, size=len(eligible))
    order = eligible[np.argsort(sort_keys, kind="stable")]
    del sort_keys
    present, firsts, counts = np.unique(face_labels[order], return_index=True, return_counts=True)
    least = {
        each.manifest.people: config.min_faces or config.recipe.min_faces(each.manifest.dataset) for each in sets.sets
    }
    identities, excluded = [sets.identities[label] for label in present.tolist()], set(config.excluded)
    is_allowed = np.array([each not in excluded for each in identities], bool)
    chosen = np.flatnonzero(is_allowed & (counts >= [least[people] for people, _ in identities]))
    chosen = np.sort(rng.permutation(chosen)[: config.max_identities])
    if len(chosen) < 2:
        most = max(least.values())
        limit = f" with {most} or more faces (see --min-faces)" if most > 1 else ""
        raise OcularshardsError(f"{sets.name} has {len(chosen)} identities{limit}. Training needs two or more.")
    quotas = np.zeros_like(counts)
    quotas[chosen] = np.minimum(counts[chosen], config.max_faces or counts.max())
    place_in_identity = np.arange(len(order)) - np.repeat(firsts, counts)
    return present[chosen], order[place_in_identity < np.repeat(quotas, counts)], quotas


def held_out(faces: NDArray[np.integer], share: float) -> NDArray[np.integer]:
    """Evenly spaced among faces sorted by identity, so that fractions of a face carry over to the next."""
    if not share:
        return faces[:0]
    picked = np.floor(np.arange(1, len(faces) + 1) * share + 1e-9)
    return faces[np.diff(picked, prepend=0) > 0] if len(faces) * share >= 1 else faces[-1:]


def _fold_lists(sets: SetUnion, fold: int | None) -> _Lists | None:
    """None where no set has folds."""
    for each in sets.sets:
        if each.manifest.has_only_pairs:
            raise OcularshardsError(
                f"{each.name} knows only its test pairs, and not who is who. It cannot be trained on."
            )
    with_folds = [each for each in sets.sets if each.manifest.has_folds or each.manifest.has_pairs]
    if not with_folds:
        if fold is not None:
            raise OcularshardsError(f"--fold is for a set that came with folds, and {sets.name} has none.")
        return None
    if fold is None:
        raise OcularshardsError(
            f"{with_folds[0].name} holds its own test subjects, in folds. Choose one, as with --fold 1."
        )
    parts = []
    for each in sets.sets:
        every = np.ones(len(each), bool)
        parts.append(_Lists(every, *_listed(each, fold)) if each in with_folds else _Lists(~every, every, ~every))
    return _Lists(*map(np.concatenate, zip(*parts, strict=True)))


def _listed(shards: ShardSet, fold: int) -> tuple[Mask, Mask]:
    """The crops in the fold's training list, and in its validation list."""
    sources, masks = shards.index("source")["source"], []
    for part in ("train", "val"):
        wanted = [("protocol", "=", OPEN_WORLD), ("fold", "=", fold), ("part", "=", part)]
        listed = shards.table(FOLDS, filters=wanted) if shards.manifest.has_folds else None
        if not listed:
            raise OcularshardsError(f"{shards.name} was built without {OPEN_WORLD}/{part}_fold{fold}.txt.")
        masks.append(np.asarray(pc.is_in(sources, listed["source"].cast(pa.string()))))
    return masks[0], masks[1]
