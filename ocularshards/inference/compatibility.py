"""Whether a model can take the crops of a set."""

import numpy as np

from ocularshards.errors import OcularshardsError
from ocularshards.models.model import Card
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.statistics import asymmetry


def check_geometry(card: Card, shards: ShardSet, run: object) -> None:
    trained, given = card.geometry, shards.manifest.options
    if (trained.crop, trained.size) != (given.crop, given.size):
        raise OcularshardsError(
            f"{run} takes crops made with --crop {trained.crop} --size {trained.size}, and {shards.folder} was built "
            f"with --crop {given.crop} --size {given.size}."
        )


def mirroring(name: str, card: Card, shards: ShardSet) -> str | None:
    """Where a set's crops face the other way from a model's, they are to be mirrored, and this is the note on that."""
    if shards.manifest.options.crop != "eyes":
        return None
    trained, given = np.array(card.asymmetry), np.array(asymmetry(shards))
    if (agreement := trained @ given / max(np.linalg.norm(trained) * np.linalg.norm(given), 1e-9)) >= -0.3:
        return None
    return (
        f"The crops of {shards.folder.name} face the other way from those that {name} was trained on (correlation "
        f"{agreement:.2f}), so they are mirrored for it."
    )
