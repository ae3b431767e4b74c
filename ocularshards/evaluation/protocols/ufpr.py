"""UFPR's open-world protocol with closed validation, in the three ways that the literature counts its pairs."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.threads import map_ahead
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.trials import Protocol, Trials, make_trials
from ocularshards.options import EvaluateOptions
from ocularshards.shards.format import FACES, OPEN_WORLD, PAIRS
from ocularshards.shards.shardset import ShardSet

NEEDS = "UFPR with its experimentalProtocol folder"
AS_LISTED, NO_OWN_EYE, BOTH_EYES = "pair files", "no own-eye impostors", "both eyes averaged"
NOTE = (
    f"“{AS_LISTED}” is the headline: one eye at a time, as in the paper's Table 1. “{NO_OWN_EYE}” leaves out the "
    f"impostor pairs that are one person's two eyes. “{BOTH_EYES}” scores pairs of photos, as the paper's text says."
)


def protocol(shards: ShardSet, options: EvaluateOptions) -> Protocol:
    # Pairs are sorted out by name, so that one whose photo was lost still counts as expected.
    names = shards.table(FACES, columns=["source"])["source"].combine_chunks()
    rows = np.asarray(pc.index_in(names, shards.index("source")["source"]).fill_null(-1))

    def of_fold(fold: int) -> list[Trials]:
        wanted = [("protocol", "=", OPEN_WORLD), ("fold", "=", fold)]
        pairs = shards.table(PAIRS, columns=["first", "second", "genuine"], filters=wanted)
        return list(_countings(pairs, fold, names, rows)) if len(pairs) else []

    trials = [part for parts in map_ahead(of_fold, (1, 2, 3)) for part in parts]
    if not trials:
        raise OcularshardsError(f"{shards.name} was built without the pair files of open_world.")
    pa.default_memory_pool().release_unused()
    order = (AS_LISTED, NO_OWN_EYE, BOTH_EYES)
    return Protocol("ufpr", sorted(trials, key=lambda part: order.index(part.subset)), [NOTE])


def _countings(pairs: pa.Table, fold: int, names: pa.Array, rows: np.ndarray) -> Iterator[Trials]:
    first, second = (
        np.concatenate(
            [np.asarray(pc.index_in(chunk.dictionary, names).take(chunk.indices)) for chunk in pairs[column].chunks]
        )
        for column in ("first", "second")
    )
    genuine = np.asarray(pairs["genuine"])
    yield make_trials(AS_LISTED, rows[first][None], rows[second][None], genuine, fold=fold)

    subject, photo = (
        np.asarray(pc.dictionary_encode(pc.utf8_slice_codeunits(names, 0, end)).indices) for end in (5, -1)
    )
    fair = genuine | (subject[first] != subject[second])
    first, second, genuine = first[fair], second[fair], genuine[fair]
    yield make_trials(NO_OWN_EYE, rows[first][None], rows[second][None], genuine, fold=fold, headline=False)

    right = np.asarray(pc.ends_with(names, "R")).astype(int)
    eyes = np.full((2, photo.max() + 1), -1, np.int32)
    eyes[right, photo] = rows
    alike = right[first] == right[second]
    a, b = photo[first[alike]].astype(np.int64), photo[second[alike]].astype(np.int64)
    keys = np.minimum(a, b) * len(names) + np.maximum(a, b)
    keys = np.sort(keys << 1 | genuine[alike])
    keys = keys[np.diff(keys, prepend=-1) > 0]
    a, b = np.divmod(keys >> 1, len(names))
    yield make_trials(BOTH_EYES, eyes[:, a], eyes[:, b], (keys & 1).astype(bool), fold=fold, headline=False)
