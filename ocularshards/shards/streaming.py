"""A set as a pipeline of the `webdataset` library."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ocularshards.files import StrPath
from ocularshards.shards.manifest import Shard
from ocularshards.shards.shardset import ShardSet, decode_crop
from ocularshards.shards.verification import check_file


def stream(folder: StrPath, *, shuffle: int = 0, seed: int = 0) -> Any:
    """One pass over a set, front to back, as a webdataset pipeline of (pixels, label).

    Ranks and DataLoader workers each get their own shards, and so unequal numbers of crops. `Loader` gives equal ones.

    Args:
        folder: The set.
        shuffle: The size of the shuffle buffer. 0 keeps the stored order, which is already mixed.
        seed: Seeds the shuffling.
    """
    import webdataset
    from webdataset.tariterators import group_by_keys, tar_file_expander

    shards = ShardSet(folder)
    tars = webdataset.SimpleShardList([str(path.absolute()) for path in shards.paths], seed=seed if shuffle else None)
    opened = partial(_opened, {shard.name: shard for shard in shards.manifest.shards})
    stages = [webdataset.split_by_node, webdataset.split_by_worker, opened, tar_file_expander, group_by_keys]
    if shuffle:
        stages.append(webdataset.detshuffle(shuffle, initial=shuffle, seed=seed))
    samples = webdataset.FluidWrapper(webdataset.DataPipeline(tars, *stages))
    return samples.to_tuple("jpg", "cls").map_tuple(partial(decode_crop, size=shards.manifest.options.size), int)


def _opened(shards: dict[str, Shard], tars: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """webdataset's own opener takes paths for URLs, and misreads those with a drive letter."""
    for tar in tars:
        path = Path(tar["url"])
        check_file(path.parent, shards[path.name], content=True)
        with path.open("rb") as file:
            yield tar | {"stream": file}
