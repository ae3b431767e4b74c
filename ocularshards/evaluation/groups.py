"""Error rates for each group of an attribute, such as a sex or a device, at one threshold for all."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.statistics import Bootstrap, Roc, operating_points, sorted_scores
from ocularshards.evaluation.trials import Faces, Metric, Trials, as_reported
from ocularshards.inference.descriptors import Floats
from ocularshards.inference.thresholds import usual_point
from ocularshards.options import EvaluateOptions
from ocularshards.shards.shardset import ShardSet
from ocularshards.tables.names import name_key

MOST_GROUPS = 100
# Those of every index.
_NO_ATTRIBUTES = ("key", "source", "identity", "label", "face", "shard", "offset", "size", "checksum")


@dataclass(frozen=True, slots=True)
class GroupResult:
    """A model's rates for one group, in percent. They are None where the group lacks the pairs for them."""

    model: str
    subset: str
    metric: Metric
    group: str
    eer: float | None
    eer_interval: list[float] | None
    fmr: float | None
    fnmr: float | None
    threshold: float
    genuine: int
    impostor: int
    subjects: int
    kind: str = "group"


class Grouping:
    """A pair is in a group where both of its sides are. Names of groups are compared as those of people are."""

    def __init__(self, shards: ShardSet, options: EvaluateOptions):
        self._labels, self._options = shards.labels, options
        columns = [name for name in shards.columns if name not in _NO_ATTRIBUTES]
        if len(Faces.of(shards).crops) > 1:
            # A pair has both eyes.
            columns.remove("side")
        wanted = str(options.by).lower()
        found = [name for name in columns if wanted == name.lower().removeprefix("attribute_")]
        if not found:
            raise OcularshardsError(
                f"{shards.name} has no attribute {options.by!r}. It has {', '.join(columns) or 'none'}. "
                "A build takes attributes from --labels or --pattern."
            )
        values = shards.index(found[0])[found[0]].cast(pa.string()).fill_null("")
        spellings = pc.unique(values)
        keys = [name_key(value) for value in spellings.to_pylist()]
        distinct = sorted({*keys} - {""})
        if not 0 < len(distinct) <= MOST_GROUPS:
            raise OcularshardsError(f"{found[0]} has {len(distinct):,} values. --by takes 1 to {MOST_GROUPS}.")
        groups = pc.index_in(pa.array(keys), pa.array(distinct)).fill_null(-1)
        self._group_of_crop = np.asarray(groups.take(pc.index_in(values, spellings)))
        self._names = [spellings[keys.index(key)].as_py() for key in distinct]
        without = pc.count_distinct(shards.index("face")["face"].filter(self._group_of_crop < 0)).as_py()
        note = f"{without:,} of {shards.manifest.counts.faces:,} faces have no {options.by}, and are in no group."
        self.notes = [note] if without else []

    def results(self, model: str, trials: Trials, metric: Metric, scores: Floats) -> Iterator[GroupResult]:
        points = operating_points(*sorted_scores(scores, trials.genuine), trials.counts[1])
        threshold = points[usual_point(points)]
        first, second = self._group_of_crop[trials.first[0]], self._group_of_crop[trials.second[0]]
        groups = np.where(first == second, first, -1)
        for number, name in enumerate(self._names):
            own, own_scores = trials.keeping(groups == number), scores[groups == number]
            genuine, impostor = sorted_scores(own_scores, own.genuine)
            bootstrap = Bootstrap(own, self._labels, self._options.resamples, self._options.seed)
            has_both = all(own.counts)
            yield GroupResult(
                model,
                trials.name,
                metric,
                name,
                eer=100 * Roc.of_sorted(genuine, impostor).eer if has_both else None,
                eer_interval=bootstrap.eer_interval(own_scores) if has_both else None,
                fmr=100 * float(np.mean(impostor >= threshold)) if len(impostor) else None,
                fnmr=100 * float(np.mean(genuine < threshold)) if len(genuine) else None,
                threshold=float(as_reported(np.array(threshold), metric)),
                genuine=len(genuine),
                impostor=len(impostor),
                subjects=bootstrap.subjects,
            )
