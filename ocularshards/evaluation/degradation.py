"""Error rates on spoilt crops, and what refusing the poorest photos does for them."""

from collections.abc import Iterator, Sequence

import numpy as np

from ocularshards.base.progress import Progress
from ocularshards.cropping.spoiling import DEGRADATIONS
from ocularshards.evaluation.calibration import Scored, sample_of
from ocularshards.evaluation.results import REFUSED_SHARES, Degraded
from ocularshards.evaluation.statistics import Bootstrap, eer_of
from ocularshards.evaluation.trials import cosines_of
from ocularshards.inference.descriptors import Floats
from ocularshards.inference.quality import mean_of_used
from ocularshards.inference.thresholds import level_for

CLEAN = "clean"


def degraded(name: str, scored: Scored, kinds: Sequence[str], bootstrap: Bootstrap) -> Iterator[Degraded]:
    """Yield a model's rates on the clean crops, and then with both sides of each pair spoilt in each way."""
    yield _rates(name, CLEAN, scored, scored.descriptors, bootstrap)
    for kind in dict.fromkeys(kinds):
        with Progress(f"Describing with {name} ({kind})", len(scored.rows), "crops") as progress:
            descriptors = scored.describe(scored.rows, DEGRADATIONS[kind], progress.advance)
        yield _rates(name, kind, scored, descriptors, bootstrap)


def _rates(name: str, kind: str, scored: Scored, descriptors: Floats, bootstrap: Bootstrap) -> Degraded:
    trials, levels, quality = scored.trials, scored.thresholds.usual, scored.quality
    scores = cosines_of(trials, scored.rows, descriptors)
    passes = scores >= levels[1].score

    # The rest follows `compare` pair by pair, on a sample. These are pairs × eyes.
    sample = sample_of(trials)
    first, second = (np.searchsorted(scored.rows, side.T) for side in (sample.first, sample.second))
    cosines, likeness = scored.of_each_eye(sample, descriptors), quality.likeness(descriptors)
    qualities = quality.of(likeness)
    used = quality.usable(qualities[first]) & quality.usable(qualities[second])
    needed = quality.raised(level_for(levels, used), likeness[first], likeness[second], used)
    photos = qualities[np.unique(np.concatenate([first, second]), axis=0)]
    worse, means = np.minimum(qualities[first], qualities[second]).min(axis=1), cosines.mean(axis=1)
    kept = [worse >= least for least in np.quantile(photos.min(axis=1), REFUSED_SHARES)]
    return Degraded(
        model=name,
        subset=trials.name,
        degradation=kind,
        eer=eer_of(scores, trials.genuine),
        eer_interval=bootstrap.eer_interval(scores),
        fmr=100 * float(passes[~trials.genuine].mean()),
        fnmr=100 * float(1 - passes[trials.genuine].mean()),
        refused=100 * float(1 - quality.usable(photos).any(axis=1).mean()),
        fmr_after_refusal=100 * float((mean_of_used(cosines, used) >= needed)[~sample.genuine].mean()),
        eers_by_refusal=[
            eer_of(means[each], sample.genuine[each])
            for each in kept
            if 0 < np.count_nonzero(sample.genuine[each]) < np.count_nonzero(each)
        ],
    )
