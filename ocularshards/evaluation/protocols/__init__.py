"""One module for each protocol."""

from pathlib import Path

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.protocols import all_pairs, listed, pose, ufpr
from ocularshards.evaluation.trials import Protocol
from ocularshards.options import EvaluateOptions
from ocularshards.shards.manifest import PAIRS
from ocularshards.shards.shardset import ShardSet


def choose(shards: ShardSet, options: EvaluateOptions) -> Protocol:
    """The protocol that is named, or else the set's own."""
    own = "ufpr" if shards.has_table(PAIRS) else "pose" if shards.manifest.options.split == "pose" else "all-pairs"
    name = str(options.protocol or own)
    match name.lower():
        case "all-pairs":
            return all_pairs.protocol(shards, options.max_pairs, options.seed)
        case "pose" | "ufpr" if name.lower() != own:
            source = (
                "VGGFace2 with --split pose" if name.lower() == "pose" else "UFPR with its experimentalProtocol folder"
            )
            raise OcularshardsError(f"The {name} protocol needs a set built from {source}, and {shards.folder} is not.")
        case "pose":
            return pose.protocol(shards)
        case "ufpr":
            return ufpr.protocol(shards)
    if not Path(name).is_file():
        raise OcularshardsError(f"--protocol must be all-pairs, pose, ufpr, or a file of pairs, not {name!r}.")
    return listed.protocol(shards, Path(name))
