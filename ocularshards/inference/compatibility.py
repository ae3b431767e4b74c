"""Whether a model can take the crops of a set."""

from pathlib import Path

from ocularshards.errors import OcularshardsError
from ocularshards.models.model import Card
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.statistics import OPPOSITE, asymmetry, facing_correlation


def check_geometry(card: Card, shards: ShardSet, run: object) -> None:
    trained, given = card.geometry, shards.manifest.options
    if (trained.crop, trained.size) != (given.crop, given.size):
        raise OcularshardsError(
            f"{run} takes crops made with --crop {trained.crop} --size {trained.size}, and {shards.name} was built "
            f"with --crop {given.crop} --size {given.size}."
        )


def mirroring(name: str, card: Card, shards: ShardSet) -> str | None:
    """Where a set's crops face the other way from a model's, they are to be mirrored, and this is the note on that."""
    if shards.manifest.options.crop != "eyes" or not card.asymmetry:
        return None
    agreement = facing_correlation(card.asymmetry, asymmetry(shards))
    if agreement >= OPPOSITE:
        return None
    return (
        f"The crops of {Path(shards.name).name} face the other way from those that {name} was trained on (correlation "
        f"{agreement:.2f}), so they are mirrored for it."
    )
