"""Which crops of a set a run trains on, which it validates on, and their classes."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.shards.manifest import FOLDS
from ocularshards.shards.shardset import ShardSet
from ocularshards.training.run_config import Setup

Indices = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Part:
    rows: Indices
    classes: Indices


@dataclass(frozen=True, slots=True)
class Split:
    identities: list[str]
    train: Part
    validation: Part


def split(shards: ShardSet, setup: Setup) -> Split:
    """The eyes of a face stay together. The identities that are left are numbered from 0."""
    rng = np.random.default_rng([setup.seed, 0, 2])
    labels, faces = shards.labels, shards.column("face")
    # Crops of one face are neighbours in the index.
    starts = np.concatenate([[True], faces[1:] != faces[:-1]])
    face_labels, face_of_crop = labels[starts], np.cumsum(starts, dtype=np.int32) - 1
    del faces
    listed = _fold_lists(shards, setup.fold)
    eligible = np.arange(len(face_labels)) if listed is None else np.unique(face_of_crop[listed[0]])

    # The faces by identity, in a random order within each.
    order = eligible[
        np.argsort(
            face_labels[eligible].astype(np.int64) << 31 | rng.integers(2**31, size=len(eligible)), kind="stable"
        )
    ]
    present, firsts, counts = np.unique(face_labels[order], return_index=True, return_counts=True)
    chosen = np.flatnonzero(counts >= setup.min_faces)
    chosen = np.sort(rng.permutation(chosen)[: setup.max_identities])
    if len(chosen) < 2:
        limit = f" with {setup.min_faces} or more faces (see --min-faces)" if setup.min_faces > 1 else ""
        raise OcularshardsError(f"{shards.folder} has {len(chosen)} identities{limit}. Training needs two or more.")
    quota = np.zeros_like(counts)
    quota[chosen] = np.minimum(counts[chosen], setup.max_faces or counts.max())
    order = order[np.arange(len(order)) - np.repeat(firsts, counts) < np.repeat(quota, counts)]

    classes = np.full(shards.manifest.counts.classes, -1, np.int32)
    classes[present[chosen]] = np.arange(len(chosen))
    roles = np.zeros(len(face_labels), np.int8)
    roles[order] = 1
    if listed is None:
        roles[held_out(order[np.repeat(quota, quota) > 1], setup.recipe.validation)] = 2
        training, validating = roles[face_of_crop] == 1, roles[face_of_crop] == 2
    else:
        training, validating = listed[0] & (roles[face_of_crop] == 1), listed[1] & (classes[labels] >= 0)
    if setup.recipe.validation and not validating.any():
        raise OcularshardsError(f"{shards.folder} has no face to validate on: each identity has only one.")
    parts = [Part(np.flatnonzero(mask).astype(np.int32), classes[labels[mask]]) for mask in (training, validating)]
    return Split([shards.identities[label] for label in present[chosen].tolist()], *parts)


def held_out(faces: NDArray[np.integer], share: float) -> NDArray[np.integer]:
    """Evenly spaced among faces sorted by identity, so that fractions of a face carry over to the next."""
    if not share:
        return faces[:0]
    picked = np.floor(np.arange(1, len(faces) + 1) * share + 1e-9)
    return faces[np.diff(picked, prepend=0) > 0] if len(faces) * share >= 1 else faces[-1:]


def _fold_lists(shards: ShardSet, fold: int | None) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
    """For UFPR, the crops in the fold's training list and in its validation list."""
    if shards.manifest.options.format != "ufpr":
        if fold is not None:
            raise OcularshardsError(f"--fold is for UFPR, and {shards.folder} has no folds.")
        return None
    if fold is None:
        raise OcularshardsError(f"{shards.folder} is UFPR, which holds its own test subjects. Choose --fold 1, 2 or 3.")
    sources, masks = shards.index("source")["source"], []
    for part in ("train", "val"):
        wanted = [("protocol", "=", "open_world"), ("fold", "=", fold), ("part", "=", part)]
        if not shards.has_table(FOLDS) or not len(listed := shards.table(FOLDS, filters=wanted)):
            raise OcularshardsError(f"{shards.folder} was built without open_world/{part}_fold{fold}.txt.")
        masks.append(np.asarray(pc.is_in(sources, listed["source"].cast(pa.string()))))
    return masks[0], masks[1]
