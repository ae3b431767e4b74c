"""Every face against every other, or a sample of those pairs."""

import numpy as np
from numpy.typing import NDArray

from ocularshards.evaluation.trials import Faces, Protocol, Trials
from ocularshards.options import EvaluateOptions
from ocularshards.shards.shardset import ShardSet

Numbers = NDArray[np.int64]


def protocol(shards: ShardSet, options: EvaluateOptions) -> Protocol:
    faces = Faces.of(shards)
    order = distinct_photos(faces, shards)
    trials, notes = pairs_among(faces, order, options.max_pairs, options.seed)
    if copies := len(faces.labels) - len(order):
        note = f"{copies:,} photos are left out as copies of another photo of the same identity, byte for byte."
        notes.insert(0, note)
    return Protocol("all-pairs", [trials], notes)


def pairs_among(faces: Faces, order: Numbers, max_pairs: int, seed: int) -> tuple[Trials, list[str]]:
    """Return the pairs of the faces in `order`, which is by identity, and a note where they are only a sample."""
    rng = np.random.default_rng(seed)
    # In the order of sides and then identities, a face's later partners are a run of genuine ones and one of impostors.
    order = order[np.argsort(faces.sides[order], kind="stable")]
    sides = faces.sides[order].astype(np.int64)
    classes = sides << 32 | faces.labels[order]
    after = np.arange(1, len(order) + 1)
    ends, side_ends = np.searchsorted(classes, classes, "right"), np.searchsorted(sides, sides, "right")
    genuine, impostor = int((ends - after).sum()), int((side_ends - ends).sum())
    # Genuine pairs are the scarce ones, so a sample keeps as many as half of it will hold.
    some_genuine = min(genuine, max(max_pairs // 2, max_pairs - impostor))
    some_impostor = min(impostor, max_pairs - some_genuine)
    runs = _pairs(after, ends - after, some_genuine, rng), _pairs(ends, side_ends - ends, some_impostor, rng)
    first, second = order.astype(np.int32)[np.concatenate(runs, axis=1)]
    trials = faces.trials("all", first, second, np.arange(len(first)) < some_genuine)
    notes = []
    if len(first) < genuine + impostor:
        notes.append(
            f"A sample (seed {seed}): {some_genuine:,} of {genuine:,} genuine pairs and {some_impostor:,} of "
            f"{impostor:,} impostor pairs."
        )
    return trials, notes


def distinct_photos(faces: Faces, shards: ShardSet) -> Numbers:
    """Return the faces by identity, without the later copies of a photo."""
    checksums = shards.photo_checksums()[faces.crops[:, :-1].max(axis=0)]
    order = np.lexsort((checksums, faces.labels))
    labels, checksums = faces.labels[order], checksums[order]
    firsts = np.sort(order[np.append(True, (labels[1:] != labels[:-1]) | (checksums[1:] != checksums[:-1]))])
    return np.asarray(firsts[np.argsort(faces.labels[firsts], kind="stable")], np.int64)


def _pairs(starts: Numbers, lengths: Numbers, count: int, rng: np.random.Generator) -> NDArray[np.int32]:
    """Return `count` of the pairs (i, j) with j in the run of `lengths[i]` from `starts[i]`."""
    ends = np.cumsum(lengths)
    picked = np.arange(count) if count == ends[-1] else _distinct(int(ends[-1]), count, rng)
    first = np.searchsorted(ends, picked, "right")
    return np.array([first, starts[first] + picked - (ends - lengths)[first]], np.int32)


def _distinct(total: int, count: int, rng: np.random.Generator) -> Numbers:
    """Draw a number from each of `count` equal stretches. `rng.choice` would need up to fifty times the memory."""
    quotient, remainder = divmod(total, count)
    edges = np.arange(count + 1)
    edges = edges * quotient + edges * remainder // count
    return rng.integers(edges[:-1], edges[1:])
