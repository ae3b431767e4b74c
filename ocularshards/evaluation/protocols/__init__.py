"""One module for each protocol."""

from collections.abc import Callable
from dataclasses import dataclass

from ocularshards.base.files import local_path
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.protocols import pairs, pose, ufpr
from ocularshards.evaluation.trials import Protocol
from ocularshards.options import EvaluateOptions
from ocularshards.shards.shardset import ShardSet


@dataclass(frozen=True, slots=True)
class ProtocolSpec:
    make: Callable[[ShardSet, EvaluateOptions], Protocol]
    # Whether a set has what it needs, and what such a set is built from.
    suits: Callable[[ShardSet], bool] = lambda shards: True
    needs: str = ""


# It has no pairs, and so a module of its own, `evaluation.identification`.
IDENTIFICATION = "identification"
# By the name that --protocol takes. The default is the first that suits the set.
PROTOCOLS = {
    "ufpr": ProtocolSpec(ufpr.protocol, lambda shards: shards.manifest.has_pairs, ufpr.NEEDS),
    "pose": ProtocolSpec(pose.protocol, lambda shards: shards.has_poses, pose.NEEDS),
    "own-pairs": ProtocolSpec(pairs.own_pairs, lambda shards: shards.manifest.has_only_pairs, pairs.NEEDS),
    "all-pairs": ProtocolSpec(pairs.all_pairs, lambda shards: not shards.manifest.has_only_pairs, "labelled images"),
}


def choose(shards: ShardSet, options: EvaluateOptions) -> Protocol:
    """Return the protocol that is named, or else the set's own."""
    name = str(options.protocol or next(name for name, spec in PROTOCOLS.items() if spec.suits(shards)))
    if spec := PROTOCOLS.get(name.lower()):
        if not spec.suits(shards):
            raise OcularshardsError(
                f"The {name} protocol needs a set built from {spec.needs}, and {shards.name} is not."
            )
        return spec.make(shards, options)
    if not (path := local_path(name)).is_file():
        names = ", ".join(sorted([*PROTOCOLS, IDENTIFICATION]))
        raise OcularshardsError(f"--protocol must be {names}, or a file of pairs, not {name!r}.")
    return pairs.listed_pairs(shards, path)
