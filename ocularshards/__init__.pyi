from .building.run import build as build
from .building.split import split as split
from .demonstration import demo as demo
from .diagnosis import doctor as doctor
from .errors import OcularshardsError as OcularshardsError, UnusablePhoto as UnusablePhoto
from .evaluation.overlap import overlap as overlap
from .exporting import export as export
from .inference.embed import embed as embed
from .inference.enrolment import Enrolment as Enrolment, enrol as enrol
from .inference.gallery import Gallery as Gallery, Match as Match
from .inference.matcher import (
    Comparison as Comparison,
    Matcher as Matcher,
    Ranking as Ranking,
    compare as compare,
    search as search,
)
from .loading.augmentation import Augmentation as Augmentation
from .loading.loader import Loader as Loader
from .models.model import load_model as load_model
from .options import (
    BuildOptions as BuildOptions,
    EvaluateOptions as EvaluateOptions,
    LandmarkOptions as LandmarkOptions,
    OverlapOptions as OverlapOptions,
    SplitOptions as SplitOptions,
    TrainOptions as TrainOptions,
    TuneOptions as TuneOptions,
)
from .report.run import evaluate as evaluate
from .shards.inspect import info as info, verify as verify
from .shards.shardset import ShardSet as ShardSet, stream as stream
from .shards.sheets import preview as preview
from .shards.transfer import push as push
from .training.prefetch import prefetch as prefetch
from .training.run import train as train
from .training.tuning import tune as tune

__version__: str
