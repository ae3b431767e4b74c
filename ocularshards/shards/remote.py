"""Sets in object storage, fetched once for each node into a cache."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ocularshards.caches import home_cache, node_cache
from ocularshards.errors import OcularshardsError, needs
from ocularshards.files import StrPath, publish, publishing, remove_partials, sha256
from ocularshards.locks import locked
from ocularshards.progress import Progress, log
from ocularshards.shards.manifest import MANIFEST, File, parse_manifest
from ocularshards.shards.verification import problem_with

T = TypeVar("T")
_ATTEMPTS = 5
_THREADS = 16


def is_url(data: StrPath) -> bool:
    return isinstance(data, str) and "://" in data


def without_secrets(text: object) -> str:
    """A URL without its user, password and query. Any other text stays as it is."""
    scheme, mark, rest = str(text).partition("://")
    place, _, query = rest.partition("?")
    # There is no telling whether that @ ends a password with a ? in it, or is part of the query.
    return scheme + mark + ("..." if "@" in query else place.rpartition("@")[2])


def fetch(data: StrPath, cache: StrPath | None = None) -> Path:
    """The local folder of a set. An fsspec URL is fetched into `cache`, unless it is there already.

    The default is the node's own cache, unless `prefetch` has put the set into the home folder's.
    """
    if not is_url(data):
        return Path(data)
    remote = _Remote(str(data))
    text = remote.retrying(MANIFEST, lambda: remote.files.cat_file(remote.path(MANIFEST)))
    manifest = parse_manifest(text, f"{remote.name}/{MANIFEST}")
    name = manifest.checksum[:24]
    if cache is None:
        cache = home_cache() if (home_cache() / name / MANIFEST).exists() else node_cache() / "sets"
    folder = Path(cache).expanduser() / name
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with locked(folder / ".lock"):
        remove_partials(folder)
        wanted = [file for file in manifest.files if problem_with(folder, file, content=False)]
        size = sum(file.size for file in wanted)
        if size > shutil.disk_usage(folder).free:
            raise OcularshardsError(f"{folder} has no room for the {size / 1e9:.1f} GB of {remote.name}. Use --cache.")
        if wanted:
            log.info("Fetching %d files (%.2f GB) of %s into %s", len(wanted), size / 1e9, remote.name, folder)
        with ThreadPoolExecutor(_THREADS) as threads, Progress("Fetching", len(wanted), "files") as progress:
            for _ in threads.map(lambda file: remote.download(file, folder), wanted):
                progress.advance(1)
        publish(folder / MANIFEST, text)
    return folder


class _Remote:
    """Errors of storage libraries quote URLs and headers, so only their kind is ever passed on."""

    def __init__(self, url: str):
        with needs("train"):
            import fsspec

        self.name = without_secrets(url).rstrip("/")
        base, mark, query = url.partition("?")
        self._query = mark + query if base.startswith("http") or "::http" in base else ""
        try:
            self.files: Any
            self.files, self._root = fsspec.core.url_to_fs(base.rstrip("/"))
        except ImportError as error:
            raise OcularshardsError(f"Cannot open {self.name}: {error}") from None
        except Exception as error:
            unknown = str(error).startswith("Protocol not known")
            reason = "fsspec knows no such protocol" if unknown else type(error).__name__
            raise OcularshardsError(f"Cannot open {self.name}: {reason}.") from None

    def path(self, name: str) -> str:
        return f"{self._root}/{name}{self._query}"

    def download(self, file: File, folder: Path) -> None:
        def attempt() -> None:
            self.files.get_file(self.path(file.name), str(partial))
            if sha256(partial) != file.sha256:
                raise ChecksumMismatch

        with publishing(folder / file.name) as partial:
            self.retrying(file.name, attempt)

    def retrying(self, name: str, action: Callable[[], T]) -> T:
        for attempt in range(_ATTEMPTS):
            time.sleep(0.25 * (2**attempt - 1))
            try:
                return action()
            except ChecksumMismatch:
                reason = "its checksum is not the manifest's"
            except Exception as error:
                if _is_denial(error):
                    reason = "access was denied. Check the credentials"
                    break
                if isinstance(error, FileNotFoundError):
                    # Hugging Face, for one, answers for a private repository as for none.
                    reason = "there is no such file, or it is private and the credentials give no access"
                    break
                status = getattr(error, "status", None)
                reason = f"the server answered {status}" if isinstance(status, int) else type(error).__name__
        raise OcularshardsError(f"Cannot fetch {self.name}/{name}: {reason}.")


def _is_denial(error: BaseException) -> bool:
    """Each storage library has its own way: gcsfs raises OSError("Forbidden: ..."), or an error with a `code`."""
    response = getattr(error, "response", None)
    code = getattr(error, "status", None) or getattr(response, "status_code", None) or vars(error).get("code")
    return (
        isinstance(error, PermissionError)
        or code in (401, 403)
        or str(error).startswith(("Forbidden", "Anonymous caller"))
        or (error.__cause__ is not None and _is_denial(error.__cause__))
    )


class ChecksumMismatch(Exception):
    pass
