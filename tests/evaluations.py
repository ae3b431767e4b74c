"""What the tests of evaluation and of its report share."""

import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from support import run

from ocularshards import EvaluateOptions, ShardSet

QUICK = EvaluateOptions(resamples=50)


def descriptors_for(folder, path, noise=1.0, seed=0, keep=slice(None)):
    """Made elsewhere: each identity's own values, and noise."""
    shards, rng = ShardSet(folder), np.random.default_rng(seed)
    values = np.abs(
        3
        + rng.standard_normal((shards.labels.max() + 1, 8))[shards.labels]
        + noise * rng.standard_normal((len(shards), 8))
    )
    table = shards.index("source", "side").append_column("descriptor", pa.array(values.tolist()))
    pq.write_table(table.take(rng.permutation(np.arange(len(shards))[keep])), path)
    return path


def one(results, **wanted):
    (row,) = (row for row in results if wanted.items() <= row.items())
    return row


def compiled(folder):
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{results}\end{document}"
    return run("pdflatex", "-halt-on-error", document, cwd=folder, stdin=subprocess.DEVNULL, errors="replace")
