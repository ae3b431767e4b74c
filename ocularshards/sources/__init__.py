"""One module for each layout of a data set. Each turns what lies on a disk into a `Catalog`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ocularshards.errors import OcularshardsError
from ocularshards.options import BuildOptions, flag
from ocularshards.shards.manifest import MANIFEST
from ocularshards.sources import folders, ms1m, ufpr, vggface2, webdataset
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.readers.photos import PACKED

ONE_EYE = "Those need --format eyes, which this version does not have yet: it reads cut-out eyes only in UFPR's layout."


@dataclass(frozen=True, slots=True)
class Source:
    """A layout of files that `build` reads."""

    # Whether a path is in this layout.
    recognises: Callable[[Path], bool]
    read: Callable[[Request], Catalog]
    # The fields of `BuildOptions` that are for this source, and are refused for the others.
    options: tuple[str, ...] = ()
    # Whether the photos at a path are ordinary files, which can be used without their identities.
    is_plain_folder: Callable[[Path], bool] = lambda path: False


# By the name that --format takes. They are asked in this order whether a path is theirs.
FORMATS = {
    "ufpr": Source(ufpr.recognises, ufpr.read, options=("left_letter",)),
    "vggface2": Source(vggface2.recognises, vggface2.read, options=("split", "pose_list")),
    "ms1m": Source(ms1m.recognises, ms1m.read, is_plain_folder=ms1m.is_plain_folder),
    "webdataset": Source(webdataset.recognises, webdataset.read),
    "folders": Source(Path.is_dir, folders.read, is_plain_folder=lambda path: True),
}


def read(layout: str, request: Request) -> Catalog:
    """The catalog of a source whose format is `layout`."""
    for name, source in FORMATS.items():
        for option in source.options:
            given = getattr(request.options, option) != getattr(BuildOptions, option)
            if given and option not in FORMATS[layout].options:
                raise OcularshardsError(
                    f"{flag(option)} is for the format {name}, and this source's format is {layout}."
                )
    return replace(FORMATS[layout].read(request), format=layout)


def recognise(path: Path, named: str | None) -> str:
    """The format of a source, unless the user has `named` it."""
    if not path.exists():
        raise OcularshardsError(f"{path} does not exist.")
    if named == "eyes":
        raise OcularshardsError(f"Cannot read {path} as images of one eye. {ONE_EYE}")
    if named is not None and named not in FORMATS:
        raise OcularshardsError(f"--format must be one of {', '.join(FORMATS)}, not {named!r}.")
    if path.suffix.lower() in PACKED and path.is_file():
        raise OcularshardsError(f"{path} is an archive that cannot be read as it is. Unpack it, and name its folder.")
    if named is None and (path / MANIFEST).exists() and any(path.glob("shard-*.idx")):
        raise OcularshardsError(f"{path} is a built set already. Build from the photos.")
    found = named or next((name for name, source in FORMATS.items() if source.recognises(path)), None)
    if found is None or (found == "folders" and not path.is_dir()):
        raise OcularshardsError(f"{path} is not a source: name a folder, a .rec file or a tar.")
    return found
