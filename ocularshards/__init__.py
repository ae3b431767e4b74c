"""Eye-crop shards from face data sets, and fast training and evaluation of periocular recognition.

Names are imported when first used, so that building and reading shards never loads torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ocularshards.errors import OcularshardsError, UnusablePhoto, needs

if TYPE_CHECKING:
    from ocularshards.building.run import build
    from ocularshards.building.split import split
    from ocularshards.demonstration import demo
    from ocularshards.diagnosis import doctor
    from ocularshards.evaluation.overlap import overlap
    from ocularshards.exporting import export
    from ocularshards.inference.embed import embed
    from ocularshards.inference.enrolment import Enrolment, enrol
    from ocularshards.inference.gallery import Gallery, Match
    from ocularshards.inference.matcher import Comparison, Matcher, Ranking, compare, search
    from ocularshards.loading.augmentation import Augmentation
    from ocularshards.loading.loader import Loader
    from ocularshards.models.model import load_model
    from ocularshards.options import (
        BuildOptions,
        EvaluateOptions,
        LandmarkOptions,
        OverlapOptions,
        SplitOptions,
        TrainOptions,
        TuneOptions,
    )
    from ocularshards.report.run import evaluate
    from ocularshards.shards.inspect import info, verify
    from ocularshards.shards.shardset import ShardSet, stream
    from ocularshards.shards.sheets import preview
    from ocularshards.shards.transfer import push
    from ocularshards.training.prefetch import prefetch
    from ocularshards.training.run import train
    from ocularshards.training.tuning import tune

# ONNX Runtime reads this when it is imported, and otherwise reports its use to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__all__ = [
    "Augmentation",
    "BuildOptions",
    "Comparison",
    "Enrolment",
    "EvaluateOptions",
    "Gallery",
    "LandmarkOptions",
    "Loader",
    "Match",
    "Matcher",
    "OcularshardsError",
    "OverlapOptions",
    "Ranking",
    "ShardSet",
    "SplitOptions",
    "TrainOptions",
    "TuneOptions",
    "UnusablePhoto",
    "build",
    "compare",
    "demo",
    "doctor",
    "embed",
    "enrol",
    "evaluate",
    "export",
    "info",
    "load_model",
    "overlap",
    "prefetch",
    "preview",
    "push",
    "search",
    "split",
    "stream",
    "train",
    "tune",
    "verify",
]

# Each name's module, and the extra that it needs.
_HOMES = {
    "Augmentation": ("loading.augmentation", None),
    "BuildOptions": ("options", None),
    "EvaluateOptions": ("options", None),
    "LandmarkOptions": ("options", None),
    "Loader": ("loading.loader", "train"),
    "ShardSet": ("shards.shardset", None),
    "OverlapOptions": ("options", None),
    "SplitOptions": ("options", None),
    "overlap": ("evaluation.overlap", None),
    "split": ("building.split", None),
    "TrainOptions": ("options", None),
    "TuneOptions": ("options", None),
    "build": ("building.run", None),
    "compare": ("inference.matcher", None),
    "search": ("inference.matcher", None),
    "Matcher": ("inference.matcher", None),
    "Gallery": ("inference.gallery", None),
    "Match": ("inference.gallery", None),
    "Comparison": ("inference.matcher", None),
    "Ranking": ("inference.matcher", None),
    "Enrolment": ("inference.enrolment", None),
    "enrol": ("inference.enrolment", None),
    "demo": ("demonstration", "train"),
    "doctor": ("diagnosis", None),
    "embed": ("inference.embed", None),
    "evaluate": ("report.run", "eval"),
    "export": ("exporting", "export"),
    "info": ("shards.inspect", None),
    "load_model": ("models.model", "eval"),
    "prefetch": ("training.prefetch", "train"),
    "preview": ("shards.sheets", None),
    "push": ("shards.transfer", None),
    "stream": ("shards.shardset", None),
    "train": ("training.run", "train"),
    "tune": ("training.tuning", "train"),
    "verify": ("shards.inspect", None),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'ocularshards' has no attribute {name!r}")
        module, extra = _HOMES[name]
        with needs(extra):
            return getattr(import_module(f"ocularshards.{module}"), name)
