"""What a set's manifest says, and whether its files still agree."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import msgspec

from ocularshards.base.files import StrPath
from ocularshards.base.progress import Progress
from ocularshards.base.threads import Background
from ocularshards.errors import OcularshardsError
from ocularshards.shards.format import File, Manifest
from ocularshards.shards.remote import open_store


def info(folder: StrPath) -> dict[str, Any]:
    """Return the counts and options of a set.

    Args:
        folder: The set's folder or URL.
    """
    manifest = open_store(folder).manifest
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


def verify(folder: StrPath) -> Manifest:
    """Check every byte of a set against its manifest, and raise an error that names each file that differs.

    Args:
        folder: The set's folder or URL.
    """
    store = open_store(folder, use_prefetched=False)
    # Where the store is away, this raises, and the files that are left are not tried.
    if problems := list(filter(None, for_each_file("Verifying", store.problem_with, store.manifest.files, 8))):
        raise OcularshardsError("\n".join(problems))
    return store.manifest


def for_each_file[T](title: str, action: Callable[[File], T], files: Sequence[File], threads: int) -> list[T]:
    """Work on files side by side, show the progress, and return the results. The first failure ends it."""
    total, results = sum(file.size >> 20 for file in files), []
    with closing(Background(threads).ahead(action, files, None)) as done, Progress(title, total, "MiB") as progress:
        for result, file in zip(done, files, strict=True):
            results.append(result)
            progress.advance(file.size >> 20)
    return results
