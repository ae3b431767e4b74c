"""A user's own file of pairs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.trials import Faces, Protocol, make_trials
from ocularshards.shards.manifest import FACES
from ocularshards.shards.shardset import ShardSet
from ocularshards.sources.readers import names
from ocularshards.sources.readers.pairs import read_pairs


def protocol(shards: ShardSet, path: Path) -> Protocol:
    """Names are those of photos, whose eyes are averaged, or in a set of single eyes those of the eyes."""
    pairs, inputs = read_pairs(path), shards.table(FACES, columns=["source", "identity"])
    first, second = (
        _find(pairs[column].combine_chunks(), inputs["source"], path, shards) for column in ("first", "second")
    )
    identity = np.asarray(inputs["identity"].combine_chunks().dictionary_encode().indices)
    genuine = np.asarray(pairs["genuine"]) if "genuine" in pairs.column_names else identity[first] == identity[second]
    if shards.manifest.has_single_eyes:
        crops, sources = np.append(np.arange(len(shards)), -1)[None], shards.index("source")["source"]
    else:
        faces = Faces.of(shards)
        crops, sources = faces.crops, faces.sources
    crops = crops[:, np.asarray(pc.index_in(inputs["source"], sources).fill_null(-1))]
    notes = []
    if odd := int((genuine != (identity[first] == identity[second])).sum()):
        notes.append(
            f"{odd:,} pairs of {path.name} are marked otherwise than the set's identities say. "
            "The file's marks are used."
        )
    return Protocol(path.name, [make_trials("all", crops[:, first], crops[:, second], genuine)], notes)


def _find(written: pa.DictionaryArray, sources: pa.ChunkedArray, path: Path, shards: ShardSet) -> np.ndarray:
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
