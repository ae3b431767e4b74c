"""insightface's test sets, such as lfw.bin: pairs of aligned faces in ten folds, with no identities."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ocularshards.identities import linked
from ocularshards.shards.manifest import TEST_PAIRS
from ocularshards.sources.aligned import sample_sizes, with_template
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.filters import Filters
from ocularshards.sources.readers.pair_pickle import read_pair_pickle
from ocularshards.sources.readers.spool import spool

_FOLDS = 10


def recognises(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".bin"


def read(request: Request) -> Catalog:
    """An image that is in several pairs is stored once, and named by its first place in the file."""
    images, genuine = read_pair_pickle(request.path)
    firsts: dict[bytes, int] = {}
    pairs = np.array([firsts.setdefault(image, at) for at, image in enumerate(images)]).reshape(-1, 2)
    members = [(_name(at), image) for image, at in firsts.items()]
    faces = spool(request.path, request.scratch, "", lambda: members).rename_columns({"name": "source"})
    # Two groups that no genuine pair links may well be one person too.
    people = linked(pairs[genuine].tolist(), len(images))
    faces = faces.append_column("identity", pa.array([str(people[at]) for at in firsts.values()]))
    folds = [np.full(len(part), fold, np.int8) for fold, part in enumerate(np.array_split(pairs, _FOLDS), 1)]
    first, second = (pa.array(map(_name, column), pa.string()) for column in pairs.T.tolist())
    table = pa.table({"first": first, "second": second, "genuine": genuine, "fold": np.concatenate(folds)})
    catalog = Catalog("", request.scratch, faces)
    return replace(
        with_template(catalog, request, sample_sizes(catalog)), filters=Filters(), tables={TEST_PAIRS: table}
    )


def _name(place: int) -> str:
    return f"{place:06d}"
