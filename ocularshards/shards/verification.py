"""What a set's manifest says, and whether its files still agree."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath, sha256
from ocularshards.progress import Progress
from ocularshards.shards.manifest import File, Manifest, read_manifest


def summary(manifest: Manifest) -> dict[str, Any]:
    return {
        **msgspec.to_builtins(manifest.counts),
        "dataset": manifest.dataset,
        "drawn": manifest.synthetic,
        "shards": len(manifest.shards),
        "bytes": sum(file.size for file in manifest.files),
        "options": msgspec.to_builtins(manifest.options),
        "format_version": manifest.format_version,
        "checksum": manifest.checksum,
    }


def info(folder: StrPath) -> dict[str, Any]:
    """The counts and options of a set.

    Args:
        folder: The set.
    """
    return summary(read_manifest(Path(folder)))


def problem_with(folder: Path, file: File, *, content: bool) -> str | None:
    path = folder / file.name
    if not path.is_file():
        return f"{path} is missing."
    if (size := path.stat().st_size) != file.size:
        return f"{path} has {size:,} bytes, not the {file.size:,} that were built. Was it copied in part?"
    if content and sha256(path) != file.sha256:
        return f"{path} is damaged: its checksum is not the manifest's."
    return None


def check_file(folder: Path, file: File, *, content: bool) -> None:
    if problem := problem_with(folder, file, content=content):
        raise OcularshardsError(problem)


def verify(folder: StrPath) -> Manifest:
    """Check every byte of a set against its manifest. Raises an error that names each file that differs.

    Args:
        folder: The set.
    """
    manifest = read_manifest(Path(folder))
    problems = []
    total = sum(file.size >> 20 for file in manifest.files)
    with ThreadPoolExecutor(8) as threads, Progress("Verifying", total, "MiB") as progress:
        findings = threads.map(lambda file: problem_with(Path(folder), file, content=True), manifest.files)
        for file, problem in zip(manifest.files, findings, strict=True):
            progress.advance(file.size >> 20)
            if problem:
                problems.append(problem)
    if problems:
        raise OcularshardsError("\n".join(problems))
    return manifest
