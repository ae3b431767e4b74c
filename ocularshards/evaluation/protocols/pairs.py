"""Protocols that any set can have: all pairs of its faces, or those of a list."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.trials import Faces, Protocol, Trials, make_trials
from ocularshards.options import EvaluateOptions
from ocularshards.shards.format import FACES, TEST_PAIRS
from ocularshards.shards.shardset import ShardSet
from ocularshards.tables import names
from ocularshards.tables.pairs import read_pairs

Numbers = NDArray[np.int64]


def all_pairs(shards: ShardSet, options: EvaluateOptions) -> Protocol:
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


_KEPT_BY = {"too_small": "--keep-all", "turned_away": "--keep-all", "no_landmarks": "--detect missing"}
NEEDS = "a file of test pairs, such as lfw.bin"


def own_pairs(shards: ShardSet, options: EvaluateOptions) -> Protocol:
    """Return the pairs that the set was built from."""
    pairs = shards.table(TEST_PAIRS, read_dictionary=["first", "second"])
    return _protocol(shards, pairs, Path(shards.manifest.dataset))


def listed_pairs(shards: ShardSet, path: Path) -> Protocol:
    return _protocol(shards, read_pairs(path), path)


def _protocol(shards: ShardSet, pairs: pa.Table, path: Path) -> Protocol:
    """Return the protocol of listed pairs, which name photos, or in a set of single eyes the eyes."""
    inputs = shards.table(FACES, columns=["source", "identity", "status"])
    first, second = (
        find_listed(pairs[column].combine_chunks(), inputs["source"], path, shards) for column in ("first", "second")
    )
    identity = np.asarray(inputs["identity"].combine_chunks().dictionary_encode().indices)
    same = identity[first] == identity[second]
    genuine = np.asarray(pairs["genuine"]) if "genuine" in pairs.column_names else same
    if same.any() and not same.all() and genuine[same].mean() < genuine[~same].mean():
        raise OcularshardsError(
            f"{path} marks pairs of two identities of {shards.name} as genuine more often than pairs of one. "
            "Mark 1 for one person and 0 for two, in a column named same, or leave the marks out."
        )
    if shards.manifest.has_single_eyes:
        crops, sources = np.append(np.arange(len(shards)), -1)[None], shards.index("source")["source"]
    else:
        faces = Faces.of(shards)
        crops, sources = faces.crops, faces.sources
    crops = crops[:, np.asarray(pc.index_in(inputs["source"], sources).fill_null(-1))]
    notes = []
    if dropped := dropped_photos(inputs.take(np.union1d(first, second)), path.name):
        notes.append(dropped)
    if odd := int((genuine != same).sum()):
        notes.append(
            f"{odd:,} pairs of {path.name} are marked otherwise than the set's identities say. "
            "The file's marks are used."
        )
    trials = make_trials("all", crops[:, first], crops[:, second], genuine)
    if dropped and not all(trials.among(np.ones(len(shards), bool)).counts):
        raise OcularshardsError(f"Too few pairs are left for an error rate. {dropped}")
    if "fold" in pairs.column_names:
        trials = replace(trials, folds=np.asarray(pairs["fold"]))
    return Protocol(path.name, [trials], notes)


def dropped_photos(listed: pa.Table, name: str) -> str | None:
    """Return a note on those of a list's photos that the build did not keep, with the option that does."""
    parts = []
    for count in pc.value_counts(listed["status"]).to_pylist():
        if count["values"] != "kept":
            examples = listed["source"].filter(pc.equal(listed["status"], count["values"]))[:3].to_pylist()
            option = _KEPT_BY.get(count["values"])
            advice = f"; build with {option} to keep them" if option else ""
            parts.append(f"{count['counts']:,} {count['values']} (such as {', '.join(examples)}{advice})")
    return f"The set lacks photos of {name}: {' and '.join(parts)}." if parts else None


def find_listed(written: pa.DictionaryArray, sources: pa.ChunkedArray, path: Path, shards: ShardSet) -> np.ndarray:
    found = names.find(pa.chunked_array([written.dictionary]), sources)
    if found.null_count:
        example = written.dictionary.filter(found.is_null().combine_chunks())[0].as_py()
        raise OcularshardsError(
            f"{path} has {found.null_count:,} name(s) that {shards.name} was not built from, such as {example!r}. "
            f"The set's names look like {sources[0].as_py()!r}."
        )
    # Such as train/ann/1 and test/ann/1, which are two photos.
    spellings = pa.table({"place": found, "name": pc.utf8_lower(names.tidy(written.dictionary))})
    spellings = spellings.group_by("place").aggregate([("name", "min"), ("name", "max")])
    for row in spellings.filter(pc.not_equal(spellings["name_min"], spellings["name_max"])).to_pylist():
        shorter, longer = sorted((row["name_min"], row["name_max"]), key=len)
        if not longer.endswith(shorter):
            raise OcularshardsError(
                f"{path} names both {shorter!r} and {longer!r}, and {shards.name} has one photo that ends so."
            )
    return np.asarray(found.take(written.indices))
