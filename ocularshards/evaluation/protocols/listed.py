"""Pairs from a list: a user's own file, or the one that a set was built from."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.trials import Faces, Protocol, make_trials
from ocularshards.options import EvaluateOptions
from ocularshards.shards.manifest import FACES, TEST_PAIRS
from ocularshards.shards.shardset import ShardSet
from ocularshards.sources.readers import names
from ocularshards.sources.readers.pairs import read_pairs

_KEPT_BY = {"too_small": "--keep-all", "turned_away": "--keep-all", "no_landmarks": "--detect missing"}
NEEDS = "a file of test pairs, such as lfw.bin"


def own_pairs(shards: ShardSet, options: EvaluateOptions) -> Protocol:
    """Return the pairs that the set was built from."""
    pairs = shards.table(TEST_PAIRS, read_dictionary=["first", "second"])
    return _protocol(shards, pairs, Path(shards.manifest.dataset))


def protocol(shards: ShardSet, path: Path) -> Protocol:
    return _protocol(shards, read_pairs(path), path)


def _protocol(shards: ShardSet, pairs: pa.Table, path: Path) -> Protocol:
    """Names are those of photos, whose eyes are averaged, or in a set of single eyes those of the eyes."""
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
