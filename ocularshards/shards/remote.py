"""Sets behind an fsspec URL, whose blocks are fetched into the node's cache as they are needed."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from ocularshards.caches import home_cache
from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath, is_url, without_secrets
from ocularshards.shards.cache import KEPT, Cache
from ocularshards.shards.manifest import MANIFEST, File, Manifest, parse_manifest, problem_with
from ocularshards.shards.store import (
    Block,
    Crops,
    LocalCopy,
    Store,
    Unreachable,
    WrongLength,
    packed_places,
    pause_before,
    read_spans,
    spans_of,
)

# A mistyped address looks like a store that is away, so the manifest is not waited for as long as the rest.
_OPENING_SECONDS = 20.0
# A request costs about as much as this many bytes more of another.
_REQUEST_BYTES = 64 << 10


def open_store(
    data: StrPath, cache: StrPath | None = None, cache_limit: float | None = None, *, use_prefetched: bool = True
) -> Store:
    """The store of a folder or a URL. A URL whose set `prefetch` has downloaded is read from that folder."""
    if not is_url(data):
        return Store.of_folder(Path(data))
    remote = RemoteStore(str(data), Cache(cache, cache_limit))
    parents = [remote.cache.folder] if cache else [remote.cache.folder, home_cache()]
    for parent in parents if use_prefetched else ():
        folder = folder_for(remote.manifest, parent)
        complete = (folder / MANIFEST).exists()
        if complete and not any(problem_with(folder, file, content=False) for file in remote.manifest.files):
            return Store.of_folder(folder)
    return remote


def folder_for(manifest: Manifest, parent: Path) -> Path:
    """Where a whole copy of a set goes."""
    return parent / manifest.checksum[:24]


class RemoteStore(Store):
    is_remote = True
    reads_until_damaged = 7
    threads = 16

    def __init__(self, url: str, cache: Cache):
        self.cache = cache
        self.name = without_secrets(url).rstrip("/")
        base, mark, query = url.partition("?")
        is_http = base.startswith("http") or "::http" in base
        self._base, self._query = base.rstrip("/"), mark + query if is_http else ""
        self._connect()
        self.gives_up = lambda seconds: seconds > _OPENING_SECONDS
        self.manifest_text, manifest = self._read_manifest()
        # Simple web servers answer a request for a range with the whole file.
        self._has_ranges = not is_http or len(self.retrying(MANIFEST, partial(self._get, MANIFEST, 0, 1))) == 1
        super().__init__(self.name, manifest)

    def check_sizes(self) -> None:
        """Not here, where it would take a request for each file."""

    def problem_with(self, file: File) -> str | None:
        try:
            self.copy(file, None)
        except Unreachable:
            raise
        except OcularshardsError as error:
            return str(error)
        return None

    def open_table(self, file: File) -> pa.NativeFile:
        # The cache may be emptied meanwhile.
        with suppress(FileNotFoundError):
            return self._open_table(file)
        return self._open_table(file)

    def _open_table(self, file: File) -> pa.NativeFile:
        name = file.sha256[:24] + ".parquet"
        with self.cache.fetching(name):
            path = self.cache.find(name)
            if path and file.name not in self._checked_tables:
                cached = File(name, file.size, file.sha256)
                path = None if problem_with(Path(path).parent, cached, content=True) else path
            self._checked_tables.add(file.name)
            if path:
                return pa.OSFile(path)
            self.cache.remove(name)
            with self.cache.adding(name, file.size) as target:
                self.copy(file, target, threads=8)
                target.flush()
                # Opened now, because it can be evicted as soon as it has its name.
                return pa.OSFile(target.name)

    def extent(self, block: Block) -> Block:
        return block if self._has_ranges else Block(block.shard, 0, block.shard.size)

    def room(self) -> float:
        return self.cache.limit

    def locate(self, block: Block, crops: Crops | None = None) -> LocalCopy:
        return self._fetch(block, crops)._replace(data=None)

    def load(self, block: Block, crops: Crops | None = None) -> LocalCopy:
        copy = self._fetch(block, crops)
        if copy.data is not None and self._has_ranges:
            return copy
        span = (block.start - copy.start, block.end - block.start) if crops is None else (0, int(crops["size"].sum()))
        try:
            return copy._replace(start=block.start, data=read_spans(copy.path, [span]))
        except OSError:
            # It has been evicted already. The reader fetches again what it does not find.
            return copy._replace(data=b"")

    def discard(self, block: Block, copy: LocalCopy) -> None:
        for name in (Path(copy.path).name, _name_of(self.extent(block))):
            self.cache.remove(name)

    def _fetch(self, block: Block, crops: Crops | None) -> LocalCopy:
        """With its data, if it was fetched just now. Some `crops` get a file of their own."""
        extent = self.extent(block)
        if crops is None:
            path, data = self._cached(_name_of(extent), lambda: self.read(*extent))
            return LocalCopy(path, extent.start, data=data)

        def gather() -> bytes:
            are_few = self._has_ranges and 8 * crops["size"].sum() < block.end - block.start
            if are_few and not self.cache.find(_name_of(extent)):
                return b"".join(self.read(block.shard, offset, offset + size) for offset, size in spans_of(crops))
            return read_spans(self.locate(block).path, spans_of(crops, extent.start))

        name = f"{_name_of(block)}-{xxh3_64_hexdigest(crops['offset'].tobytes())}{KEPT}"
        path, data = self._cached(name, gather)
        return LocalCopy(path, moved=packed_places(crops), data=data)

    def _cached(self, name: str, content: Callable[[], bytes]) -> tuple[str, bytes | None]:
        """The path of a file in the cache, and its bytes if it is new. The first rank to need it adds it."""
        failures, data = 0, None
        while (path := self.cache.find(name)) is None:
            try:
                with self.cache.fetching(name):
                    if self.cache.find(name) is None:
                        data = content()
                        with self.cache.adding(name, len(data)) as file:
                            file.write(data)
            except OSError as error:
                # After a failure the cache measures the disk again, and makes room.
                failures += 1
                if failures > 2:
                    raise OcularshardsError(
                        f"Cannot write to the cache {self.cache.folder}: {error.strerror}."
                    ) from None
        return path, data

    def _read_manifest(self) -> tuple[bytes, Manifest]:
        """It has no checksum, so it counts as damaged only where it cannot be parsed three times."""
        for attempt in count():
            pause_before(attempt)
            text = self.retrying(MANIFEST, partial(self._get, MANIFEST, None, None))
            try:
                return text, parse_manifest(text, f"{self.name}/{MANIFEST}")
            except OcularshardsError:
                if attempt >= 2:
                    raise
        raise AssertionError

    def _connect(self) -> None:
        import fsspec

        try:
            self._files: Any
            self._files, self._root = fsspec.core.url_to_fs(self._base)
        except ImportError as error:
            raise OcularshardsError(f"Cannot open {self.name}: {error}") from None
        except Exception as error:
            unknown = str(error).startswith("Protocol not known")
            reason = "fsspec knows no such protocol" if unknown else type(error).__name__
            raise OcularshardsError(f"Cannot open {self.name}: {reason}.") from None
        self._process = os.getpid()

    def _get(self, name: str, start: int | None, end: int | None, seconds: float) -> bytes:
        # fsspec's connections do not survive a fork, such as a DataLoader's.
        if self._process != os.getpid():
            self._connect()
        timeout = {"timeout": seconds} if self._files.async_impl else {}
        data: bytes = self._files.cat_file(f"{self._root}/{name}{self._query}", start=start, end=end, **timeout)
        return data

    def _read_once(self, file: File, start: int, end: int, seconds: float) -> bytes:
        if self._has_ranges:
            return self._get(file.name, start, end, seconds)
        return self._get(file.name, None, None, seconds)[start:end]

    def _chunk_ranges(self, file: File) -> list[tuple[int, int]]:
        return super()._chunk_ranges(file) if self._has_ranges else [(0, file.size)]

    def _explain(self, name: str, error: BaseException) -> tuple[str, bool]:
        """Errors of storage libraries quote URLs and headers, so only their kind is ever passed on."""
        if isinstance(error, WrongLength | TimeoutError):
            return super()._explain(name, error)
        if _is_denial(error):
            return "access was denied. Check the credentials", True
        if isinstance(error, FileNotFoundError):
            # Hugging Face, for one, answers for a private repository as for none.
            return "there is no such file, or it is private and the credentials give no access", True
        status = getattr(error, "status", None)
        return f"the server answered {status}" if isinstance(status, int) else type(error).__name__, False


def _name_of(block: Block) -> str:
    return f"{block.shard.sha256[:24]}-{block.start}-{block.end}"


def _is_denial(error: BaseException) -> bool:
    """Each storage library has its own way: gcsfs raises OSError("Forbidden: ..."), or an error with a `code`."""
    response = getattr(error, "response", None)
    code = getattr(error, "status", None) or getattr(response, "status_code", None) or vars(error).get("code")
    return (
        isinstance(error, PermissionError)
        or code in (401, 403)
        or str(error).startswith(("Forbidden", "Anonymous caller"))
        or type(error).__name__ == "NoCredentialsError"
        or (error.__cause__ is not None and _is_denial(error.__cause__))
    )
