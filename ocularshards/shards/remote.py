"""Sets behind an fsspec URL, whose blocks are fetched into the node's cache as they are needed."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from ocularshards.base.files import StrPath, home_cache, is_url, locked, publish, publishing, remove_partials
from ocularshards.base.progress import Progress, log
from ocularshards.base.threads import Background
from ocularshards.errors import OcularshardsError, without_secrets
from ocularshards.shards.cache import KEPT, Cache
from ocularshards.shards.format import MANIFEST, File, Manifest, Shard, parse_manifest, problem_with
from ocularshards.shards.store import (
    CHUNK_BYTES,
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
        self._is_http = base.startswith("http") or "::http" in base
        self._base, self._query = base.rstrip("/"), mark + query if self._is_http else ""
        self._connect()
        self.gives_up = lambda seconds: seconds > _OPENING_SECONDS
        self.manifest_text, manifest = self._read_manifest()
        # Whether a request for a part of a shard has been answered with all of it. None means that none was made.
        self._sent_whole = None if self._is_http else False
        super().__init__(self.name, manifest)

    def check_sizes(self) -> None:
        """Do nothing: checking would take a request for each file."""

    def problem_with(self, file: File) -> str | None:
        try:
            self.copy(file, None)
        except Unreachable:
            raise
        except OcularshardsError as error:
            return str(error)
        return None

    def open_table(self, file: File) -> pa.NativeFile:
        return self._using_cache(partial(self._open_table, file))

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
        return _whole(block.shard) if self._sends_whole_shards() else block

    def room(self) -> float:
        return self._using_cache(lambda: self.cache.limit)

    def locate(self, block: Block, crops: Crops | None = None) -> LocalCopy:
        return self._fetch(block, crops)._replace(data=None)

    def load(self, block: Block, crops: Crops | None = None) -> LocalCopy:
        copy = self._fetch(block, crops)
        if copy.data is not None:
            return copy
        span = (block.start - copy.start, block.end - block.start) if crops is None else (0, int(crops["size"].sum()))
        try:
            return copy._replace(start=block.start, data=read_spans(copy.path, [span]))
        except OSError:
            # It has been evicted already. The reader fetches again what it does not find.
            return copy._replace(data=b"")

    def discard(self, block: Block, copy: LocalCopy) -> None:
        for name in (Path(copy.path).name, _name_of(block), _name_of(_whole(block.shard))):
            self.cache.remove(name)

    def _sends_whole_shards(self) -> bool:
        """Return whether to expect that, as of a simple web server. Before any answer, one byte is asked for."""
        if self._sent_whole is None:
            smallest = min(self.manifest.shards, key=lambda shard: shard.size)
            self._using_cache(partial(self._fetch_block, Block(smallest, 0, 1), may_be_whole=True))
        return bool(self._sent_whole)

    def _fetch(self, block: Block, crops: Crops | None) -> LocalCopy:
        """Return a copy in the cache, with its data if those were fetched just now."""
        may_be_whole = self._sends_whole_shards()
        if crops is None:
            return self._using_cache(partial(self._fetch_block, block, may_be_whole=may_be_whole))
        return self._using_cache(partial(self._fetch_crops, block, crops))

    def _fetch_block(self, block: Block, *, may_be_whole: bool) -> LocalCopy:
        """Ask for the block, and keep what comes: the block or its whole shard. The first rank to need it does so."""
        extent = _whole(block.shard) if may_be_whole else block
        while (copy := self._find(block)) is None:
            with self.cache.fetching(_name_of(extent)):
                if self._find(block):
                    continue
                data = self._request(*block, extent.end - extent.start)
                is_part = len(data) == block.end - block.start
                self.cache.add(_name_of(block if is_part else _whole(block.shard)), data)
            if copy := self._find(block):
                return copy._replace(data=data if is_part else None)
        return copy

    def _find(self, block: Block) -> LocalCopy | None:
        """Return the block's file in the cache, or that of its shard, and note which of them the server has sent."""
        if path := self.cache.find(_name_of(block)):
            if self._sent_whole is None:
                self._sent_whole = False
            return LocalCopy(path, block.start)
        if path := self.cache.find(_name_of(_whole(block.shard))):
            self._sent_whole = True
            return LocalCopy(path)
        return None

    def _fetch_crops(self, block: Block, crops: Crops) -> LocalCopy:
        """Give some crops of a block a file of their own."""
        name, data = f"{_name_of(block)}-{xxh3_64_hexdigest(crops['offset'].tobytes())}{KEPT}", None
        while (path := self.cache.find(name)) is None:
            with self.cache.fetching(name):
                if self.cache.find(name) is None:
                    data = self._gather(block, crops)
                    self.cache.add(name, data)
        return LocalCopy(path, moved=packed_places(crops), data=data)

    def _gather(self, block: Block, crops: Crops) -> bytes:
        """Return the crops' bytes: by a request for each where they are few, and otherwise from their block."""
        if 8 * crops["size"].sum() < block.end - block.start and not self._find(block):
            spans = takewhile(lambda _: not self._sent_whole, spans_of(crops))
            parts = [self.read(block.shard, offset, offset + size) for offset, size in spans]
            if len(parts) == len(crops):
                return b"".join(parts)
        copy = self._fetch_block(block, may_be_whole=bool(self._sent_whole))
        return read_spans(copy.path, spans_of(crops, copy.start))

    def _using_cache[T](self, action: Callable[[], T]) -> T:
        """Try three times. The cache may be emptied meanwhile, and after a failure it measures the disk again."""
        for _ in range(3):
            try:
                return action()
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno else type(error).__name__
        raise OcularshardsError(
            f"Cannot write to the cache {self.cache.folder}: {cause}. Make room there, or name another with --cache."
        )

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
            # fsspec says which driver it lacks, and not which of our extras has it.
            lacks_s3 = getattr(error.__cause__, "name", None) == "s3fs"
            advice = 's3fs is not installed. Install it with: pip install "ocularshards[s3]"' if lacks_s3 else error
            raise OcularshardsError(f"Cannot open {self.name}: {advice}") from None
        except Exception as error:
            unknown = str(error).startswith("Protocol not known")
            reason = "fsspec knows no such protocol" if unknown else type(error).__name__
            raise OcularshardsError(f"Cannot open {self.name}: {reason}.") from None
        self._process = os.getpid()

    def _get(self, name: str, start: int | None, end: int | None, seconds: float) -> bytes:
        # fsspec's connections do not survive a fork, such as a DataLoader's.
        if self._process != os.getpid():
            self._connect()
        options: dict[str, Any] = {"timeout": seconds} if self._files.async_impl else {}
        if start is not None and self._base.startswith("http"):
            # A server that compresses a file sends all of it.
            options["headers"] = self._files.storage_options.get("headers", {}) | {"Accept-Encoding": "identity"}
        data: bytes = self._files.cat_file(f"{self._root}/{name}{self._query}", start=start, end=end, **options)
        return data

    def _read_once(self, file: File, start: int, end: int, seconds: float) -> bytes:
        data = self._get(file.name, start, end, seconds)
        if isinstance(file, Shard) and end - start < len(data) == file.size:
            self._sent_whole = True
        return data

    def _chunks(self, file: File, threads: int) -> Iterator[bytes]:
        """Ask for one byte of a large file first, so that a server that sends all of it does so only once."""
        if self._is_http and file.size > CHUNK_BYTES and len(data := self._request(file, 0, 1, file.size)) > 1:
            return iter([data])
        return super()._chunks(file, threads)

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


def _whole(shard: Shard) -> Block:
    return Block(shard, 0, shard.size)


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


def download(data: StrPath, parent: StrPath) -> Path:
    """The set's folder in `parent`. Files that are there already, and whole, are kept, and the manifest comes last."""
    if not is_url(data):
        return Path(data)
    store = RemoteStore(str(data), Cache(parent))
    folder = folder_for(store.manifest, Path(parent).expanduser())
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)

    def fetch(file: File) -> None:
        with publishing(folder / file.name) as path, path.open("wb") as target:
            store.copy(file, target)

    with locked(folder / ".lock"):
        remove_partials(folder)
        wanted = [file for file in store.manifest.files if problem_with(folder, file, content=True)]
        size = sum(file.size for file in wanted)
        if size > shutil.disk_usage(folder).free:
            raise OcularshardsError(f"{folder} has no room for the {size / 1e9:.1f} GB of {store.name}. Use --cache.")
        if wanted:
            log.info("Fetching %d files (%.2f GB) of %s into %s", len(wanted), size / 1e9, store.name, folder)
        pool = Background(store.threads)
        fetches = [pool.submit(partial(fetch, file)) for file in wanted]
        try:
            with Progress("Fetching", len(wanted), "files") as progress:
                for each in fetches:
                    each.result()
                    progress.advance(1)
        finally:
            for each in fetches:
                each.cancel()
        publish(folder / MANIFEST, store.manifest_text)
    return folder
