"""Streaming one epoch from S3 into an empty cache, beside LitData, Mosaic Streaming and webdataset."""

import importlib.metadata
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench import epoch, inputs, s3
from bench.epoch import Epoch, Job
from bench.proxy import proxy
from bench.timing import OURS, Measure, Race, Settings, measured
from ocularshards import ShardSet
from ocularshards.base.threads import usable_cores

# The seconds that each request waits, and the bytes a second that all answers share.
_CONDITIONS = {"plain": (0.0, None), "30 ms": (0.03, None), "30 ms and 50 MB/s": (0.03, 50e6)}
_MEASURES: list[Measure[Epoch]] = [
    Measure("stream", "crops/s", lambda run: (run.crops - run.first_crops) / (run.seconds - run.first_seconds)),
    Measure("stream-start", "seconds to the first batch", lambda run: run.first_seconds, cost=True),
    # A reader that is late with its first batch has fetched much of the rest by then, which flatters its rate.
    Measure("stream-epoch", "seconds for the whole epoch", lambda run: run.seconds, cost=True),
    Measure("stream-cpu", "CPU seconds", lambda run: run.cpu_seconds, cost=True),
]
_WEBDATASET = "webdataset"
# Where our pushed copy is in the bucket, and the plain tars that webdataset reads.
_PUSHED, _SET = "pushed", "set"


@dataclass(frozen=True, slots=True)
class _Peer:
    """One that has a format of its own, kept in the bucket under the name of its package."""

    package: str
    module: str


_PEERS = {
    "LitData": _Peer("litdata", "bench.baselines.peers.lit"),
    "Mosaic Streaming": _Peer("mosaicml-streaming", "bench.baselines.peers.mosaic"),
}


def _survey(settings: Settings) -> tuple[dict[str, str], dict[str, str]]:
    """The version of each peer that can run, and the reason for each that cannot."""
    versions, missing = {}, {}
    for name, peer in _PEERS.items():
        if settings.peers_python is None or not settings.wants_peer(name):
            missing[name] = "no --peers-python was given" if settings.wants_peer(name) else "--peer leaves it out"
            continue
        code = f"import importlib.metadata, {peer.module}; print(importlib.metadata.version({peer.package!r}))"
        try:
            versions[name] = epoch.isolated(settings.peers_python, "-c", code, scratch=settings.scratch)
        except RuntimeError as error:
            missing[name] = f"--peers-python cannot import it: {str(error).splitlines()[-1]}"
    if not settings.wants_peer(_WEBDATASET):
        missing[_WEBDATASET] = "--peer leaves it out"
    elif shutil.which("curl"):
        versions[_WEBDATASET] = importlib.metadata.version(_WEBDATASET)
    else:
        missing[_WEBDATASET] = "curl is not installed"
    return versions, missing


def _upload_converted(peer: _Peer, python: Path, shards: ShardSet, store: s3.Store, scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        epoch.isolated(python, "-m", peer.module, folder, *(path.absolute() for path in shards.paths), scratch=scratch)
        store.upload(filter(Path.is_file, Path(folder).iterdir()), peer.package)


def _contenders(settings: Settings, shards: ShardSet, store: s3.Store, decode: bool) -> dict[str, Callable[[], Epoch]]:
    def contender(reader: str, prefix: str, python: Path | None = None) -> Callable[[], Epoch]:
        source = f"s3://{s3.BUCKET}/{prefix}"
        job = Job(reader, source, len(shards), inputs.batch_size(shards), usable_cores(), size, urls, label_sum)
        return partial(epoch.run, job, python or sys.executable, settings.scratch, store.variables)

    size, label_sum = shards.manifest.options.size if decode else None, int(shards.labels.sum())
    urls = store.signed(f"{_SET}/{path.name}" for path in shards.paths)
    return {
        OURS: contender(f"bench.readers:{'decoded' if decode else 'jpegs'}", _PUSHED),
        **{name: contender(f"{p.module}:read", p.package, settings.peers_python) for name, p in _PEERS.items()},
        _WEBDATASET: contender("bench.baselines.peers.wds:read", _SET),
    }


def races(settings: Settings) -> Iterator[Race]:
    cases = {
        case: (condition, decode)
        for name, condition in _CONDITIONS.items()
        for decode in (False, True)
        if settings.wants(case := f"S3, {name}, {'decoded' if decode else 'JPEGs'}")
    }
    if not cases:
        return
    weed = settings.weed or shutil.which("weed")
    if not weed or not importlib.util.find_spec("s3fs"):
        reason = "s3fs is not installed" if weed else "SeaweedFS's weed is not on PATH, and no --weed was given"
        for case in cases:
            yield Race("stream", case, "crops/s", not_run=dict.fromkeys([OURS, *_PEERS, _WEBDATASET], reason))
        return
    shards, (versions, missing) = inputs.large_set(settings), _survey(settings)
    facts = inputs.described(shards) | versions | {"SeaweedFS": s3.version(Path(weed))}
    with (
        tempfile.TemporaryDirectory(dir=settings.scratch) as folder,
        s3.serving(Path(weed), Path(folder, "s3")) as store,
    ):
        pushing = ("-m", "ocularshards", "push", shards.paths[0].parent.absolute(), f"s3://{s3.BUCKET}/{_PUSHED}")
        epoch.isolated(sys.executable, *pushing, scratch=settings.scratch, variables=store.variables)
        if _WEBDATASET not in missing:
            store.upload(shards.paths, _SET)
        for name, peer in _PEERS.items():
            if settings.peers_python and name not in missing:
                _upload_converted(peer, settings.peers_python, shards, store, settings.scratch)
        for case, ((latency, rate), decode) in cases.items():
            with proxy(store.port, latency, rate) if latency else nullcontext(store.port) as port:
                contenders = _contenders(settings, shards, replace(store, port=port), decode)
                results = measured(case, _MEASURES, {**contenders, **missing}, settings.repeats)
            results[0].facts |= facts
            yield from results
