"""Getting ready for nodes that have no network."""

from collections.abc import Sequence
from pathlib import Path

from ocularshards.caches import home_cache
from ocularshards.errors import needs
from ocularshards.files import StrPath
from ocularshards.shards.remote import fetch


def prefetch(data: Sequence[StrPath] = (), nets: Sequence[str] = (), cache: StrPath | None = None) -> list[Path]:
    """Download the ImageNet weights of `nets` and the sets at the URLs `data`. Returns the sets' local folders.

    They are for other nodes, so the default `cache` is in the home folder.
    """
    for net in nets:
        # Sets alone need no torch.
        with needs("train"):
            from ocularshards.models.pretrained import imagenet_weights

        imagenet_weights(net)
    return [fetch(url, cache or home_cache()) for url in data]
