"""What a set's manifest says, and whether its files still agree."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from ocularshards.base.files import StrPath
from ocularshards.base.progress import Progress
from ocularshards.errors import OcularshardsError
from ocularshards.shards.format import Manifest
from ocularshards.shards.remote import open_store


def summary(manifest: Manifest) -> dict[str, Any]:
    return {
        **msgspec.to_builtins(manifest.counts),
        "dataset": manifest.dataset,
        "drawn": manifest.synthetic,
        "shards": len(manifest.shards),
        "bytes": manifest.size,
        "options": msgspec.to_builtins(manifest.options),
        "format_version": manifest.format_version,
        "checksum": manifest.checksum,
    }


def info(folder: StrPath) -> dict[str, Any]:
    """Return the counts and options of a set.

    Args:
        folder: The set's folder or URL.
    """
    return summary(open_store(folder).manifest)


def verify(folder: StrPath) -> Manifest:
    """Check every byte of a set against its manifest, and raise an error that names each file that differs.

    Args:
        folder: The set's folder or URL.
    """
    store = open_store(folder, use_prefetched=False)
    manifest = store.manifest
    problems = []
    total = sum(file.size >> 20 for file in manifest.files)
    with ThreadPoolExecutor(8) as threads, Progress("Verifying", total, "MiB") as progress:
        # Where the store is away, this raises, and the files that are left are not tried.
        findings = threads.map(store.problem_with, manifest.files)
        for file, problem in zip(manifest.files, findings, strict=True):
            progress.advance(file.size >> 20)
            if problem:
                problems.append(problem)
    if problems:
        raise OcularshardsError("\n".join(problems))
    return manifest
