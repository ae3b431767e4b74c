"""A whole copy of a remote set, for nodes that have no network."""

import shutil
from functools import partial
from pathlib import Path

from ocularshards.background import Background
from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath, is_url, publish, publishing, remove_partials
from ocularshards.locks import locked
from ocularshards.progress import Progress, log
from ocularshards.shards.cache import Cache
from ocularshards.shards.manifest import MANIFEST, File, problem_with
from ocularshards.shards.remote import RemoteStore, folder_for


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
