"""A set as a pipeline of the `webdataset` library."""

from functools import partial
from typing import Any

from ocularshards.files import StrPath
from ocularshards.shards.shardset import ShardSet, decode_crop


def stream(folder: StrPath, *, shuffle: int = 0, seed: int = 0) -> Any:
    """One pass over a set as a `webdataset.WebDataset` of (pixels, label), read front to back.

    `shuffle` is the size of the shuffle buffer; 0 keeps the stored order, which is already mixed. Ranks and DataLoader
    workers each get their own shards, and so unequal numbers of crops. `Loader` gives equal ones.
    """
    import webdataset

    shards = ShardSet(folder)
    dataset = webdataset.WebDataset(
        [path.resolve().as_uri() for path in shards.paths],
        shardshuffle=len(shards.paths) if shuffle else False,
        detshuffle=True,
        seed=seed,
        nodesplitter=webdataset.split_by_node,
        empty_check=False,
    )
    if shuffle:
        dataset = dataset.compose(webdataset.detshuffle(shuffle, initial=shuffle, seed=seed))
    return dataset.to_tuple("jpg", "cls").map_tuple(partial(decode_crop, size=shards.manifest.options.size), int)
