"""Which crops of a set a run trains on, which it validates on, and their classes."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.shards.manifest import FOLDS, OPEN_WORLD
from ocularshards.shards.shardset import ShardSet
from ocularshards.training.run_config import RunConfig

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


def split(shards: ShardSet, config: RunConfig) -> Split:
    """The eyes of a face stay together. The identities that are left are numbered from 0."""
    rng = np.random.default_rng([config.seed, 0, 2])
    labels, faces = shards.labels, shards.column("face")
    # Crops of one face are neighbours in the index.
    starts = np.concatenate([[True], faces[1:] != faces[:-1]])
    face_labels, face_of_crop = labels[starts], np.cumsum(starts, dtype=np.int32) - 1
    del faces
    listed = _fold_lists(shards, config.fold)
    eligible = np.arange(len(face_labels)) if listed is None else np.unique(face_of_crop[listed[0]])

    # The faces by identity, in a random order within each.
    sort_keys = face_labels[eligible].astype(np.int64) << 31 | rng.integers(2**31, size=len(eligible))
    order = eligible[np.argsort(sort_keys, kind="stable")]
    present, firsts, counts = np.unique(face_labels[order], return_index=True, return_counts=True)
    chosen = np.flatnonzero(counts >= config.min_faces)
    chosen = np.sort(rng.permutation(chosen)[: config.max_identities])
    if len(chosen) < 2:
        limit = f" with {config.min_faces} or more faces (see --min-faces)" if config.min_faces > 1 else ""
        raise OcularshardsError(f"{shards.folder} has {len(chosen)} identities{limit}. Training needs two or more.")
    quota = np.zeros_like(counts)
    quota[chosen] = np.minimum(counts[chosen], config.max_faces or counts.max())
    place_in_identity = np.arange(len(order)) - np.repeat(firsts, counts)
    order = order[place_in_identity < np.repeat(quota, counts)]

    classes = np.full(shards.manifest.counts.classes, -1, np.int32)
    classes[present[chosen]] = np.arange(len(chosen))
    roles = np.zeros(len(face_labels), np.int8)
    roles[order] = 1
    if listed is None:
        roles[held_out(order[np.repeat(quota, quota) > 1], config.recipe.validation)] = 2
        training, validating = roles[face_of_crop] == 1, roles[face_of_crop] == 2
    else:
        training, validating = listed[0] & (roles[face_of_crop] == 1), listed[1] & (classes[labels] >= 0)
    if config.recipe.validation and not validating.any():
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
    """For a set with folds, the crops in the fold's training list and in its validation list."""
    if not (shards.manifest.has_folds or shards.manifest.has_pairs):
        if fold is not None:
            raise OcularshardsError(f"--fold is for a set that came with folds, and {shards.folder} has none.")
        return None
    if fold is None:
        raise OcularshardsError(f"{shards.folder} holds its own test subjects, in folds. Choose one, as with --fold 1.")
    sources, masks = shards.index("source")["source"], []
    for part in ("train", "val"):
        wanted = [("protocol", "=", OPEN_WORLD), ("fold", "=", fold), ("part", "=", part)]
        listed = shards.table(FOLDS, filters=wanted) if shards.manifest.has_folds else None
        if not listed:
            raise OcularshardsError(f"{shards.folder} was built without {OPEN_WORLD}/{part}_fold{fold}.txt.")
        masks.append(np.asarray(pc.is_in(sources, listed["source"].cast(pa.string()))))
    return masks[0], masks[1]
