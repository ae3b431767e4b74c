"""Whole sets on their way to a URL, compressed, and back from one."""

import hashlib
import io
import shutil
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path

import pyarrow as pa

from ocularshards.base.files import StrPath, is_url, local_path, locked, publish, publishing, remove_partials
from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError, without_secrets
from ocularshards.shards.cache import Cache
from ocularshards.shards.clients import is_http
from ocularshards.shards.format import COMPRESSED, MANIFEST, File, Frames, Manifest, problem_with, pushed_manifest
from ocularshards.shards.inspect import for_each_file
from ocularshards.shards.read import Layout
from ocularshards.shards.remote import RemoteStorage, RemoteStore, folder_for, open_store
from ocularshards.shards.store import Unreachable

# What is saved is the tars' padding and the JPEGs' headers. Higher levels gain little, and are slower to expand.
_LEVEL = -1
_UPLOADS = 8
# Each upload has only a part of the line, so it is tried for longer than a read.
_UPLOAD_SECONDS = 900.0
# Starts the name of the empty file by which an unfinished push holds its place.
_CLAIM = "unfinished-push-"


def push(folder: StrPath, url: StrPath) -> Manifest:
    """Upload a set with its shards compressed, and return its manifest. The same call goes on after an interruption.

    Args:
        folder: The set's folder or URL.
        url: Where the copy goes: a URL or a folder with no other files in it.
    """
    source = open_store(folder)
    source.check_sizes()
    manifest, target = source.manifest, _Target(str(url if is_url(url) else local_path(url)), source.manifest)
    if not target.claim():
        log.info("%s holds this set already.", target.name)
        return manifest
    layout, frames = Layout([source]), dict[str, Frames]()
    blocks = {shard.name: numbers for _, shard, numbers in layout.shards()}

    def upload(file: File) -> None:
        source.copy(file, content := io.BytesIO())
        if file.name not in blocks:
            return target.put(file.name, content.getvalue())
        cuts = sorted({0, file.size, *(layout.block(number)[1].start for number in blocks[file.name][1:])})
        codec, tar = pa.Codec("zstd", _LEVEL), memoryview(content.getvalue())
        parts = [codec.compress(tar[start:end], asbytes=True) for start, end in pairwise(cuts)]
        frames[file.name] = Frames(cuts, list(accumulate(map(len, parts), initial=0)))
        return target.put(file.name + COMPRESSED, b"".join(parts))

    for_each_file("Pushing", upload, manifest.files, _UPLOADS)
    target.finish(pushed_manifest(manifest, {name: frames[name] for name in blocks}))
    return manifest


class _Target(RemoteStorage):
    """The place that a set is pushed to."""

    verb = "write"

    def __init__(self, url: str, manifest: Manifest):
        if is_http(url):
            raise OcularshardsError(
                f"Cannot push to the web server {without_secrets(url)}. Push to the folder or bucket that it serves."
            )
        super().__init__(url)
        self._manifest, self._claim = manifest, _CLAIM + hashlib.sha256(manifest.as_json()).hexdigest()[:24]
        self._sizes: dict[str, int] = {}

    def claim(self) -> bool:
        """Take the place, unless other files are in it. Return whether anything is left to upload."""
        if self._holds_all():
            return False
        is_new = self._claim not in self._sizes
        self.put(self._claim, b"")
        # Of two pushes that start together, at least one sees the other's claim now.
        try:
            self._holds_all()
        except OcularshardsError:
            if is_new:
                self._release()
            raise
        self.gives_up = lambda seconds: seconds > _UPLOAD_SECONDS
        return True

    def put(self, name: str, data: bytes) -> None:
        """Upload a file, unless an earlier push has left it whole."""
        if self._sizes.get(name) != len(data):
            self.retrying(name, lambda seconds: self._client.call(lambda to: to.put(name, data, seconds)), len(data))

    def finish(self, manifest_text: bytes) -> None:
        self._sizes.pop(MANIFEST, None)
        self.put(MANIFEST, manifest_text)
        self._release()

    def _release(self) -> None:
        # Credentials may allow writing and not deleting. A claim that stays does no harm to its own set.
        with suppress(OcularshardsError):
            self.retrying(self._claim, lambda _: self._client.call(lambda client: client.delete(self._claim)))

    def _holds_all(self) -> bool:
        """List the place, refuse one with files that are not this set's, and tell whether the copy is whole."""
        self._sizes = self.retrying("", lambda _: self._client.call(lambda client: client.sizes()))
        is_claimed, found = self._claim in self._sizes, None
        if any(name.startswith(_CLAIM) and name != self._claim for name in self._sizes):
            raise OcularshardsError(f"{self.name} holds an unfinished push of another set. Choose another place.")
        if MANIFEST in self._sizes:
            try:
                found = self.read_manifest()
            except OcularshardsError as error:
                # In a folder, a kill can cut our own manifest short.
                if isinstance(error, Unreachable) or not is_claimed or "Upgrade" in str(error):
                    raise
        if found is None:
            if self._sizes and not is_claimed:
                raise OcularshardsError(
                    f"{self.name} holds other files, such as {min(self._sizes)}. Choose a new place."
                )
            return False
        manifest, frames = found
        if manifest != self._manifest or not frames:
            what = "this set uncompressed" if manifest == self._manifest else "another set"
            raise OcularshardsError(f"{self.name} holds {what}. Choose another place.")
        expected = {file.name: file.size for file in manifest.files if file.name not in frames}
        expected |= {name + COMPRESSED: each.compressed[-1] for name, each in frames.items()}
        return not is_claimed and expected.items() <= self._sizes.items()


def download(data: StrPath, parent: StrPath) -> Path:
    """Fetch a set into a folder of `parent`, as plain tars, and return that folder. Files that are whole are kept."""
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
        for_each_file("Fetching", fetch, wanted, store.threads)
        publish(folder / MANIFEST, store.manifest.as_json())
    return folder
