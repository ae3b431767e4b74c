"""Sets behind a URL and pushed copies, whose blocks go into the node's cache as they are needed."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, count, groupby, takewhile
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from ocularshards.base.files import StrPath, home_cache, is_url, local_path
from ocularshards.errors import OcularshardsError, without_secrets
from ocularshards.shards.cache import KEPT, Cache
from ocularshards.shards.clients import Client, explain, is_http
from ocularshards.shards.format import (
    COMPRESSED,
    MANIFEST,
    File,
    Frames,
    Manifest,
    Shard,
    manifest_text,
    parse_manifest,
    problem_with,
)
from ocularshards.shards.store import (
    CHUNK_BYTES,
    Block,
    Spans,
    Storage,
    Store,
    Unreachable,
    pause_before,
    read_part,
    read_spans,
)

# A mistyped address looks like a store that is away, so its first answer is not waited for as long as the rest.
OPENING_SECONDS = 20.0


def open_store(
    data: StrPath, cache: StrPath | None = None, cache_limit: float | None = None, *, use_prefetched: bool = True
) -> Store:
    """Return the store of a folder or a URL. A URL whose set `prefetch` has downloaded is read from that folder."""
    cache = cache and local_path(cache)
    if not is_url(data):
        folder = Path(data)
        manifest, frames = parse_manifest(manifest_text(folder), folder / MANIFEST)
        # A pushed copy is a plain set again once its tars have been restored.
        if all((folder / name).exists() for name in frames):
            return Store(str(folder), manifest)
    remote = RemoteStore(str(data), Cache(cache, cache_limit))
    folder = folder_for(remote.manifest, remote.cache.folder if cache else home_cache())
    is_prefetched = use_prefetched and (folder / MANIFEST).exists()
    if is_prefetched and not any(problem_with(folder, file, content=False) for file in remote.manifest.files):
        return Store(str(folder), remote.manifest)
    return remote


def folder_for(manifest: Manifest, parent: Path) -> Path:
    """Return the place of a whole copy of a set."""
    return parent / manifest.checksum[:24]


class RemoteStorage(Storage):
    """The files under a URL, which need not be a set yet."""

    reads_until_damaged = 7

    def __init__(self, url: str):
        Storage.__init__(self, without_secrets(url).rstrip("/"))
        self._client = Client(url)
        self.gives_up = lambda seconds: seconds > OPENING_SECONDS

    def read_manifest(self) -> tuple[Manifest, dict[str, Frames]]:
        """Fetch the manifest. It has no checksum, so it counts as damaged where it cannot be parsed three times."""
        for attempt in count():
            pause_before(attempt)
            text = self.retrying(MANIFEST, partial(self._get, MANIFEST, None))
            try:
                return parse_manifest(bytes(text), f"{self.name}/{MANIFEST}")
            except OcularshardsError:
                if attempt >= 2:
                    raise
        raise AssertionError

    def _get(self, name: str, span: tuple[int, int] | None, seconds: float) -> memoryview:
        return memoryview(self._client.call(lambda client: client.get(name, span, seconds)))

    def _explain(self, error: BaseException) -> tuple[str, bool]:
        return explain(error)


class RemoteStore(RemoteStorage, Store):
    """A set whose blocks are read through the cache. Those of a pushed copy stay compressed in it."""

    is_remote = True
    threads = 32

    def __init__(self, url: str, cache: Cache):
        self.cache, self._is_http = cache, is_http(url)
        # Whether a request for a part of a shard has been answered with all of it. None means that none was made.
        self._sent_whole = None if self._is_http else False
        RemoteStorage.__init__(self, url)
        manifest, self._frames = self.read_manifest()
        Store.__init__(self, self.name, manifest)
        self.is_compressed = bool(self._frames)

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

    def extent(self, block: Block) -> Block:
        return _whole(block.shard) if self._sends_whole_shards() else block

    def room(self) -> float:
        return self._using_cache(lambda: self.cache.limit)

    def locate(self, block: Block) -> tuple[str, int]:
        if block.shard.name not in self._frames:
            return self._using_cache(partial(self._fetch, block, self.extent(block)))[:2]
        # Reading crops one by one needs the block expanded. That takes the place of its frame.
        if not (path := self.cache.find(_name_of(block))):
            path = self._using_cache(partial(self.cache.add, _name_of(block), self.load(block)))
            self.cache.remove(_name_of(self._frames_of(block)[0]))
        return path, block.start

    def load(self, block: Block) -> memoryview:
        if block.shard.name not in self._frames:
            path, start, data = self._using_cache(partial(self._fetch, block, self.extent(block)))
        elif expanded := self.cache.find(_name_of(block)):
            path, start, data = expanded, block.start, None
        else:
            return self._from_frames(block, self.load)
        with suppress(OSError):
            return data or read_part(path, block.start - start, block.end - block.start)
        # It has been evicted. Readers fetch its crops again.
        return memoryview(b"")

    def pick(self, block: Block, spans: Spans) -> list[bytes]:
        if path := self.cache.find(_kept_name(block, spans)):
            sizes = [size for _, size in spans]
            return _cached(path, list(zip(accumulate(sizes, initial=0), sizes, strict=False)), 0)
        if not block.is_more_than_needed_for(spans) or (self._frames and not self.cache.find(_name_of(block))):
            return block.cut(self.load(block), spans)
        if not self._frames and not self._sends_whole_shards() and not self._find(block):
            asked = takewhile(lambda _: not self._sent_whole, spans)
            crops = [self.read(block.shard, offset, offset + size).tobytes() for offset, size in asked]
            if len(crops) == len(spans):
                return crops
        path, start = self.locate(block)
        return _cached(path, spans, start)

    def keep(self, block: Block, spans: Spans, data: memoryview) -> None:
        if not self.cache.find(name := _kept_name(block, spans)):
            self._using_cache(partial(self.cache.add, name, b"".join(block.cut(data, spans))))

    def discard(self, block: Block) -> None:
        for each in (block, self._frames_of(block)[0]) if self._frames else [block]:
            self.cache.remove(_name_of(each))
            self.cache.remove(_name_of_whole(each.shard))

    def read(self, file: File, start: int, end: int) -> memoryview:
        if isinstance(file, Shard) and file.name in self._frames:
            return self._from_frames(Block(file, start, end), lambda frames: self.read(*frames))
        return super().read(file, start, end)

    def _open_table(self, file: File) -> pa.NativeFile:
        name = file.sha256[:24] + ".parquet"
        while True:
            with self.cache.fetching(name):
                if not (path := self.cache.find(name)):
                    with self.cache.adding(name, file.size) as target:
                        self.copy(file, target, threads=8)
                        target.flush()
                        self._checked_tables.add(file.name)
                        # Opened now, because it can be evicted as soon as it has its name.
                        return pa.OSFile(target.name)
            # Outside the lock, so that a node's ranks check it side by side.
            cached = File(name, file.size, file.sha256)
            if file.name in self._checked_tables or not problem_with(Path(path).parent, cached, content=True):
                self._checked_tables.add(file.name)
                return pa.OSFile(path)
            self.cache.remove(name)

    def _sends_whole_shards(self) -> bool:
        """Return whether to expect that, as of a simple web server. Before any answer, one byte is asked for."""
        if self._sent_whole is None:
            smallest = self._stored(min(self.manifest.shards, key=lambda shard: shard.size))
            self._using_cache(partial(self._fetch, Block(smallest, 0, 1), _whole(smallest)))
        return bool(self._sent_whole)

    def _fetch(self, block: Block, extent: Block) -> tuple[str, int, memoryview | None]:
        """Return what `locate` does, and the block's bytes if they came just now. `extent` is what may come.

        The first of a node's ranks to need the block asks for it, and keeps what comes: the block or its whole shard.
        """
        with self.cache.fetching(_name_of(extent)):
            if found := self._find(block):
                return *found, None
            data = self._request(*block, extent.end - extent.start)
            if len(data) > block.end - block.start:
                return self.cache.add(_name_of_whole(block.shard), data), 0, None
            self._sent_whole = bool(self._sent_whole)
            return self.cache.add(_name_of(block), data), block.start, data

    def _find(self, block: Block) -> tuple[str, int] | None:
        """Return the block's file in the cache, or that of its shard, and note which of them the server has sent."""
        if path := self.cache.find(_name_of(block)):
            self._sent_whole = bool(self._sent_whole)
            return path, block.start
        if path := self.cache.find(_name_of_whole(block.shard)):
            self._sent_whole = True
            return path, 0
        return None

    def _using_cache[T](self, action: Callable[[], T]) -> T:
        """Try an action three times. The cache may be emptied meanwhile, and a failure has it measure its disk."""
        for _ in range(3):
            try:
                return action()
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno else type(error).__name__
        raise OcularshardsError(
            f"Cannot write to the cache {self.cache.folder}: {cause}. Make room there, or name another with --cache."
        )

    def _stored[T: File](self, file: T) -> T:
        frames = self._frames.get(file.name)
        return replace(file, name=file.name + COMPRESSED, size=frames.compressed[-1]) if frames else file

    def _read_once(self, file: File, start: int, end: int, seconds: float) -> memoryview:
        data = self._get(file.name, None if end - start == file.size else (start, end), seconds)
        if isinstance(file, Shard) and end - start < len(data) == file.size:
            self._sent_whole = True
        return data

    def _frames_of(self, block: Block) -> tuple[Block, range]:
        """Return the frames that hold a part of a pushed shard, and the offsets in the tar that they expand to."""
        frames = self._frames[block.shard.name]
        first, last = bisect_right(frames.tar, block.start) - 1, bisect_left(frames.tar, block.end)
        compressed = Block(self._stored(block.shard), frames.compressed[first], frames.compressed[last])
        return compressed, range(frames.tar[first], frames.tar[last])

    def _from_frames(self, block: Block, get: Callable[[Block], memoryview]) -> memoryview:
        compressed, offsets = self._frames_of(block)
        return _expanded(get(compressed), len(offsets))[block.start - offsets.start : block.end - offsets.start]

    def _chunk_starts(self, file: File) -> Iterable[int]:
        if file.name not in self._frames:
            return super()._chunk_starts(file)
        return [next(starts) for _, starts in groupby(self._frames[file.name].tar[:-1], lambda at: at // CHUNK_BYTES)]

    def _chunks(self, file: File, threads: int) -> Iterator[memoryview]:
        """Ask for one byte of a large file first, so that a server that sends all of it does so only once."""
        stored = self._stored(file)
        if self._is_http and file.size > CHUNK_BYTES and len(data := self._request(stored, 0, 1, stored.size)) > 1:
            return iter([data if stored is file else _expanded(data, file.size)])
        return super()._chunks(file, threads)

    def _ends_by_itself(self) -> bool:
        return self._client.notices_stalls


def _expanded(frames: memoryview, size: int) -> memoryview:
    """Expand zstd frames to `size` bytes. Damaged ones give zeros, which fail the checksums like any wrong bytes."""
    with suppress(OSError):
        # Arrow writes straight into memory that it uses again. The standard library would fill new pages, twice.
        return memoryview(pa.decompress(frames, size, "zstd")).cast("B")
    return memoryview(bytes(size))


def _cached(path: str, spans: Spans, start: int) -> list[bytes]:
    """Return crops from a file in the cache, or empty ones if it has been evicted. Readers fetch those again."""
    with suppress(OSError):
        return read_spans(path, spans, start)
    return [b""] * len(spans)


def _whole(shard: Shard) -> Block:
    return Block(shard, 0, shard.size)


def _name_of(block: Block) -> str:
    return f"{_name_of_whole(block.shard)}-{block.start}-{block.end}"


def _name_of_whole(shard: Shard) -> str:
    return shard.sha256[:24] + COMPRESSED * shard.name.endswith(COMPRESSED)


def _kept_name(block: Block, spans: Spans) -> str:
    return f"{_name_of(block)}-{xxh3_64_hexdigest(repr(spans).encode())}{KEPT}"
