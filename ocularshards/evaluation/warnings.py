"""What would make a result mean less than it seems to."""

import numpy as np
from numpy.typing import NDArray

from ocularshards.identities import name_key
from ocularshards.inference.compatibility import has_other_spacing
from ocularshards.models.card import Card
from ocularshards.shards.photo_sample import overlap
from ocularshards.shards.shardset import ShardSet


def seen_before(name: str, card: Card, shards: ShardSet, rows: NDArray[np.integer]) -> list[str]:
    """What a model's training shares with `rows` of a set: identities by their names, and photos by their bytes."""
    found = []
    tested = {shards.identities[label] for label in np.unique(shards.labels[rows]).tolist()}
    trained_on = set(map(name_key, card.seen.get(shards.manifest.people, [])))
    if seen := {identity for identity in tested if name_key(identity) in trained_on}:
        found.append(
            f"{len(seen):,} of the {len(tested):,} test identities, such as {min(seen)}, "
            f"were in the training set of {name}."
        )
    photos = np.unique(shards.photo_checksums()[rows])
    if (shared := overlap(card.seen_photos, photos)).photos:
        found.append(
            f"{'' if shared.exact else 'About '}{shared.photos:,} of the {len(photos):,} test photos were in the "
            f"training set of {name}, byte for byte."
        )
    return [" ".join([*found, "The results are not those for unseen people."])] if found else []


def mismatches(name: str, card: Card, shards: ShardSet) -> list[str]:
    """Between a model and any part of a set."""
    found, options = [], shards.manifest.options
    if card.photos is None:
        overlap_found = "is found only by name" if card.identities else "with the test people cannot be noticed"
        found.append(f"{name} kept no record of its photos, so overlap {overlap_found}.")
    if card.was_taught:
        found.append(f"{name} has learned from a face model, which may have seen the test people.")
    if has_other_spacing(card, shards):
        found.append(
            f"{name} was trained with the eyes {card.geometry.eye_spacing} px apart, "
            f"and here they are {options.eye_spacing}."
        )
    return found
