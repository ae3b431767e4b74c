"""One module for each data set. Each turns what lies on a disk into a `Catalog`."""

from collections.abc import Callable
from pathlib import Path

from ocularshards.errors import OcularshardsError
from ocularshards.shards.manifest import MANIFEST
from ocularshards.sources import folders, ms1m, ufpr, vggface2, webdataset
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.readers.photos import PACKED

ONE_EYE = "Those need --format eyes, which this version does not have yet: it reads cut-out eyes only in UFPR's layout."
# Asked in this order whether a path is theirs.
FORMATS: dict[str, tuple[Callable[[Path], bool], Callable[[Request], Catalog]]] = {
    "ufpr": (ufpr.recognises, ufpr.read),
    "vggface2": (vggface2.recognises, vggface2.read),
    "ms1m": (ms1m.recognises, ms1m.read),
    "webdataset": (webdataset.recognises, ms1m.read_webdataset),
    "folders": (Path.is_dir, folders.read),
}


def recognise(path: Path, named: str | None) -> str:
    """The format of a source, unless the user has `named` it."""
    if not path.exists():
        raise OcularshardsError(f"{path} does not exist.")
    if named == "eyes":
        raise OcularshardsError(f"Cannot read {path} as images of one eye. {ONE_EYE}")
    if path.suffix.lower() in PACKED and path.is_file():
        raise OcularshardsError(f"{path} is an archive that cannot be read as it is. Unpack it, and name its folder.")
    if named is None and (path / MANIFEST).exists() and any(path.glob("shard-*.idx")):
        raise OcularshardsError(f"{path} is a built set already. Build from the photos.")
    found = named or next((name for name, (recognises, _) in FORMATS.items() if recognises(path)), None)
    if found is None or (found == "folders" and not path.is_dir()):
        raise OcularshardsError(f"{path} is not a source: name a folder, a .rec file or a tar.")
    return found
