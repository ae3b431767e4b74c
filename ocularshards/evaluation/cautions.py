"""What would make a result mean less than it seems to."""

import numpy as np
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.models.model import Card
from ocularshards.shards.looks import asymmetry
from ocularshards.shards.shardset import ShardSet


def check_geometry(card: Card, shards: ShardSet, run: object) -> None:
    trained, given = card.geometry, shards.manifest.options
    if (trained.crop, trained.size) != (given.crop, given.size):
        raise OcularshardsError(
            f"{run} takes crops made with --crop {trained.crop} --size {trained.size}, and {shards.folder} was built "
            f"with --crop {given.crop} --size {given.size}."
        )


def cautions(name: str, card: Card, shards: ShardSet, rows: NDArray[np.integer]) -> list[str]:
    """About testing a model on `rows` of a set."""
    found, options = [], shards.manifest.options
    tested = {shards.identities[label] for label in np.unique(shards.labels[rows]).tolist()}
    if seen := tested & {*card.seen.get(shards.manifest.people, [])}:
        found.append(
            f"{len(seen):,} of the {len(tested):,} test identities, such as {min(seen)}, "
            f"were in the training set of {name}. "
            "Its results are not those for unseen people."
        )
    if options.crop == "eyes":
        if options.format != "ufpr" and options.eye_spacing != card.geometry.eye_spacing:
            found.append(
                f"{name} was trained with the eyes {card.geometry.eye_spacing} px apart, "
                f"and here they are {options.eye_spacing}."
            )
        trained, given = np.array(card.asymmetry), np.array(asymmetry(shards))
        if (agreement := trained @ given / max(np.linalg.norm(trained) * np.linalg.norm(given), 1e-9)) < -0.3:
            mend = " Build UFPR again with the other --left-letter." if options.format == "ufpr" else ""
            found.append(
                f"The test crops seem to face the other way from those that {name} was trained on (correlation "
                f"{agreement:.2f}).{mend}"
            )
    return found
