"""The download of what nodes without a network will need."""

from collections.abc import Sequence
from pathlib import Path

from ocularshards.base.files import StrPath, home_cache
from ocularshards.errors import needs
from ocularshards.options import SIZE
from ocularshards.shards.transfer import download


def prefetch(data: Sequence[StrPath] = (), nets: Sequence[str] = (), cache: StrPath | None = None) -> list[Path]:
    """Download what nodes without a network will need, and return the sets' local folders.

    Args:
        data: The URLs of sets.
        nets: Networks whose pretrained weights to fetch.
        cache: The folder for the sets. They are for other nodes, so the default is in the home folder.
    """
    for net in nets:
        # Sets alone need no torch.
        with needs("train"):
            from ocularshards.models.backbones import backbone_spec
        spec = backbone_spec(net)
        size = spec.native_size or SIZE
        spec.start_pretrained(spec.make(size, {}), net, size)
    return [download(url, cache or home_cache()) for url in data]
