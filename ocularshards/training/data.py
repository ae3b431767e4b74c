"""What a run trains on: its sets, which of their crops, and their classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from ocularshards.base.files import StrPath
from ocularshards.base.memory import Allocate, shared_arrays
from ocularshards.base.progress import log
from ocularshards.base.threads import Background, map_ahead
from ocularshards.errors import OcularshardsError
from ocularshards.options import TrainOptions
from ocularshards.shards.format import FOLDS, OPEN_WORLD
from ocularshards.shards.read import Groups, chunks, map_index
from ocularshards.shards.shardset import SetUnion, ShardSet
from ocularshards.training.config import RunConfig
from ocularshards.training.objectives import UNLABELLED, read_targets

Indices = NDArray[np.int32]
Mask = NDArray[np.bool_]
_UNUSED, _TRAIN, _VALIDATE = range(3)
# About this many faces are sorted at a time, which the processor's cache holds.
_SORTED_FACES = 1 << 15
# With those 15 bits and the 31 of a draw, these fill a key.
_PLACE_BITS = 17


class TrainingData:
    """The sets that a run's options name."""

    def __init__(self, data: Sequence[StrPath], options: TrainOptions):
        def opened(names: Sequence[StrPath]) -> list[ShardSet]:
            """Open sets in the order of their content, so that the order of the options changes nothing."""
            sets = [ShardSet(name, options.cache, options.cache_limit) for name in names]
            return sorted(sets, key=lambda each: (each.manifest.people, each.manifest.checksum))

        self._teachers = options.teachers
        self.labelled = SetUnion(opened(data))
        self.unlabelled = opened(options.unlabelled)
        # The labelled sets come first, so their rows are the same in both.
        self.sets = SetUnion([*self.labelled.sets, *self.unlabelled]) if self.unlabelled else self.labelled
        self.eval_set = None if options.eval_data is None else opened([options.eval_data])[0]

    def parts(self, config: RunConfig, device: torch.device) -> tuple[Split, Tensor | None]:
        """Return the split, with the labels that the loader gives, and the teacher's table."""
        # Neither keeps all cores busy by itself.
        layout = Background(1).submit(lambda: self.sets.layout)
        parts = split(self.labelled, config)
        layout.result()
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


@dataclass(frozen=True, slots=True)
class Part:
    rows: Indices
    classes: NDArray[np.integer]


@dataclass(frozen=True, slots=True)
class Split:
    # The data set that each class comes from, and its identity's name there.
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
    """Choose the crops to train and validate on, and number their identities from 0. A face's eyes stay together."""
    least = {
        each.manifest.people: config.min_faces or config.recipe.min_faces(each.manifest.dataset) for each in sets.sets
    }
    chosen, *parts = shared_arrays(
        lambda: f"split of {sets.key} by {config}", len(sets), lambda allocate: _split(sets, config, least, allocate)
    )
    identities = sets.identities
    return Split([identities[label] for label in chosen.tolist()], Part(*parts[:2]), Part(*parts[2:]))


def _split(sets: SetUnion, config: RunConfig, least: dict[str, int], allocate: Allocate) -> None:
    """Allocate and fill the chosen labels, and the rows and classes of each part. Little is held for each crop."""
    labels, lists = sets.labels, _fold_lists(sets, config.fold)
    starts = np.concatenate([_face_starts(each) for each in sets.sets])
    face_labels = labels[starts]
    is_eligible = None if lists is None else np.logical_or.reduceat(lists.train, np.flatnonzero(starts))
    chosen, faces, quotas = _choose_faces(sets, config, least, face_labels, is_eligible)
    allocate(len(chosen), np.int32)[:] = chosen
    classes = np.full(len(quotas), -1, np.int32)
    classes[chosen] = np.arange(len(chosen))
    roles = np.full(len(face_labels), _UNUSED, np.int8)
    roles[faces] = _TRAIN
    # An identity's only face is never held out.
    faces = faces[np.repeat(quotas > 1, quotas)]
    if lists is not None:
        faces = faces[~lists.has_folds[starts][faces]]
    roles[held_out(faces, config.recipe.validation)] = _VALIDATE
    del faces, face_labels
    parts = chunks(len(labels))
    faces_before = accumulate((np.count_nonzero(starts[part]) for part in parts), initial=-1)
    jobs = zip(parts, faces_before, strict=False)
    crop_roles = np.concatenate(list(map_ahead(lambda job: roles.take(starts[job[0]].cumsum() + job[1]), jobs)))
    training, validating = crop_roles == _TRAIN, crop_roles == _VALIDATE
    if lists is not None:
        training &= lists.train
        validating |= lists.validation & (classes >= 0)[labels]
    if config.recipe.validation and not validating.any():
        raise OcularshardsError(f"{sets.name} has no face to validate on: each identity has only one.")
    for mask in (training, validating):
        _list_crops(mask, labels, classes, allocate)


def _list_crops(mask: Mask, labels: Indices, classes: Indices, allocate: Allocate) -> None:
    """Allocate and fill the rows of a mask's crops, and their classes."""
    parts = chunks(len(mask))
    edges = list(accumulate((int(np.count_nonzero(mask[part])) for part in parts), initial=0))
    rows, row_classes = allocate(edges[-1], np.int32), allocate(edges[-1], np.int32)

    def fill(at: int) -> None:
        found, place = np.flatnonzero(mask[parts[at]]), slice(edges[at], edges[at + 1])
        row_classes[place] = classes.take(labels[parts[at]].take(found))
        rows[place] = found + parts[at].start

    list(map_ahead(fill, range(len(parts))))


def _face_starts(shards: ShardSet) -> Mask:
    """Return which crops are a face's first. Those of one face are neighbours in the index."""
    starts, last = np.empty(len(shards), bool), None
    for rows, faces in map_index(shards.store, ["face"], lambda rows, table: (rows, np.asarray(table["face"]))):
        starts[rows.start], last = faces[0] != last, faces[-1]
        np.not_equal(faces[1:], faces[:-1], out=starts[rows][1:])
    return starts


def _choose_faces(
    sets: SetUnion, config: RunConfig, least: dict[str, int], face_labels: Indices, is_eligible: Mask | None
) -> tuple[NDArray[np.integer], Indices, NDArray[np.integer]]:
    """Return the labels that are trained on, their faces by identity, and how many each label has."""
    rng, identities, excluded = np.random.default_rng([config.seed, 0, 2]), sets.identities, set(config.excluded)
    eligible_labels = face_labels if is_eligible is None else face_labels[is_eligible]
    order, counts = _shuffled_by_label(eligible_labels, max(identities) + 1, rng)
    if is_eligible is not None:
        order = np.flatnonzero(is_eligible).astype(np.int32)[order]
    chosen = np.array(
        [
            label
            for label, identity in sorted(identities.items())
            if identity not in excluded and counts[label] >= max(1, least[identity[0]])
        ]
    )
    chosen = np.sort(rng.permutation(chosen)[: config.max_identities])
    if len(chosen) < 2:
        most = max(least.values())
        limit = f" with {most} or more faces (see --min-faces)" if most > 1 else ""
        raise OcularshardsError(f"{sets.name} has {len(chosen)} identities{limit}. Training needs two or more.")
    quotas = np.zeros_like(counts)
    quotas[chosen] = np.minimum(counts[chosen], config.max_faces or counts.max())
    is_within_quota = np.repeat(np.tile([True, False], len(counts)), np.column_stack([quotas, counts - quotas]).ravel())
    return chosen, order[is_within_quota], quotas


def _shuffled_by_label(labels: Indices, count: int, rng: np.random.Generator) -> tuple[Indices, NDArray[np.int64]]:
    """Return the places in `labels` by label, in a random order within each, and how many each label has."""
    draws, groups = rng.integers(2**31, size=len(labels), dtype=np.int32), Groups.of(labels, np.array([0, count]))

    def shuffle(span: tuple[int, int]) -> None:
        starts = groups.starts[span[0] : span[1] + 1]
        members = groups.members[starts[0] : starts[-1]]
        keys = np.repeat((starts[:-1] - starts[0]) << 31, np.diff(starts)) | draws.take(members)
        if len(members) >> _PLACE_BITS:
            members[:] = members[np.argsort(keys, kind="stable")]
        else:
            # Sorting keys that end in their own places gives the same several times as fast.
            members[:] = members.take(np.sort(keys << _PLACE_BITS | np.arange(len(keys))) & (1 << _PLACE_BITS) - 1)

    edges = np.searchsorted(groups.starts, range(0, len(labels), _SORTED_FACES))
    list(map_ahead(shuffle, pairwise(sorted({*edges.tolist(), count}))))
    return groups.members, np.diff(groups.starts)


def held_out(faces: NDArray[np.integer], share: float) -> NDArray[np.integer]:
    """Pick faces evenly spaced among those sorted by identity, so that fractions of a face carry over to the next."""
    if len(faces) * share < 1:
        return faces[-1:] if share else faces[:0]

    def pick(part: slice) -> NDArray[np.integer]:
        picked = np.floor(np.arange(part.start, part.stop + 1) * share + 1e-9)
        return faces[part][picked[1:] > picked[:-1]]

    return np.concatenate(list(map_ahead(pick, chunks(len(faces)))))


def _fold_lists(sets: SetUnion, fold: int | None) -> _Lists | None:
    """Return what the fold's lists allow, or None where no set has folds."""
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
    """Return the crops in the fold's training list, and in its validation list."""
    sources, masks = shards.index("source")["source"], []
    for part in ("train", "val"):
        wanted = [("protocol", "=", OPEN_WORLD), ("fold", "=", fold), ("part", "=", part)]
        listed = shards.table(FOLDS, filters=wanted) if shards.manifest.has_folds else None
        if not listed:
            raise OcularshardsError(f"{shards.name} was built without {OPEN_WORLD}/{part}_fold{fold}.txt.")
        masks.append(np.asarray(pc.is_in(sources, listed["source"].cast(pa.string()))))
    return masks[0], masks[1]
