"""Reading a tar, compressed or not, and making sure that it is whole."""

import io
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tarfile import TarError

from zlib_ng import gzip_ng_threaded, zlib_ng

from ocularshards.errors import OcularshardsError

# A tar ends in two empty blocks, and then padding to a whole record, which is 10 KiB by default.
_END, _MOST_PADDING = bytes(1024), 1 << 20


class TarStream:
    """A tar's bytes, in order. A thread inflates a compressed one ahead of the reader."""

    def __init__(self, file: io.BufferedReader):
        self.file, self._tail = file, b""
        self._stream = gzip_ng_threaded.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        self._tail = (self._tail + data[-len(_END) :])[-len(_END) :]
        return data

    def check_end(self) -> None:
        """tarfile stops without a word at zeros, a damaged header or a cut, and never reaches gzip's checksum."""
        rest = self.read(_MOST_PADDING + 1)
        # A download that was given its full length at the start, and never finished, ends in a long run of zeros.
        if len(rest) > _MOST_PADDING or rest.strip(b"\0") or self._tail != _END:
            raise TarError("it does not end as a tar does")

    def close(self) -> None:
        self._stream.close()


@contextmanager
def unpacked(archive: Path) -> Iterator[TarStream]:
    """The tar inside `archive`, which is whole if the block ends without an error."""
    try:
        with archive.open("rb") as file, closing(TarStream(file)) as stream:
            yield stream
            stream.check_end()
    except (TarError, EOFError, OSError, zlib_ng.error) as error:
        # webdataset adds the stream's repr.
        cause = str(getattr(error, "strerror", None) or error.args[0]).partition(" @ ")[0]
        raise OcularshardsError(f"{archive} is cut off or damaged ({cause}). Download it again.") from None
