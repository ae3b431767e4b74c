"""LFW's lists of pairs, which name a photo by its person and its number.

The first line gives the folds and the pairs of each kind in a fold, or the pairs alone. Then each line is either
`Name 1 4`, for one person, or `Name 1 Other 2`.
"""

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from ocularshards.errors import OcularshardsError
from ocularshards.progress import log

_NAME = r"(?!\d+ )([^\s/\\]+)"
_LINE = re.compile(rf"{_NAME} (\d{{1,4}}) (?:{_NAME} )?(\d{{1,4}})")
_HEAD_LINES = 20


def _cells(line: str) -> str:
    """With single spaces between them. pandas writes 4 as 4.0 in a column that has gaps."""
    return " ".join(re.sub(r"^(\d+)\.0$", r"\1", cell) for cell in re.split(r'[\s,;|"]+', line)).strip()


def read_numbered_pairs(path: Path) -> pa.Table | None:
    """As `read_pairs` gives them. None where the file is of another kind."""
    head: list[str] = []
    # The reader of the other kind says what is wrong with the file.
    with suppress(OSError, UnicodeDecodeError), path.open(encoding="utf-8-sig") as file:
        head = [_cells(line) for line in islice(iter(lambda: file.readline(1 << 12), ""), _HEAD_LINES)]
    start = next((at for at, line in enumerate(head) if _LINE.fullmatch(line)), None)
    if start is None or sum(bool(_LINE.fullmatch(line)) for line in head) < max(2, sum(map(bool, head)) / 3):
        return None
    rows = []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in islice(enumerate(file, 1), start, None):
            if found := _LINE.fullmatch(_cells(line)):
                name, photo, other, other_photo = found.groups()
                rows.append((_photo(name, photo), _photo(other or name, other_photo), other in (None, name)))
            elif _cells(line) and not line.startswith("#"):
                raise OcularshardsError(
                    f"{path}, line {number}: {line.strip()!r} is not `Name 1 4` or `Name 1 Other 2`."
                )
    first, second, genuine = map(pa.array, zip(*rows, strict=True))
    table = pa.table({"first": first.dictionary_encode(), "second": second.dictionary_encode(), "genuine": genuine})
    counts = next((line.split() for line in reversed(head[:start]) if re.fullmatch(r"\d{1,9}( \d{1,9})?", line)), None)
    if counts is None:
        log.warning("%s has no first line such as `10 300`, so its pairs have no folds and get no accuracy.", path)
        return table
    folds, each = int(counts[0]) if len(counts) == 2 else 1, 2 * int(counts[-1])
    if folds * each != len(rows):
        raise OcularshardsError(f"{path} has {len(rows):,} pairs, and its first line promises {folds * each:,}.")
    return table.append_column("fold", pa.array(np.arange(len(rows), dtype=np.int32) // each)) if folds > 1 else table


def _photo(name: str, number: str) -> str:
    return f"{name}/{name}_{int(number):04d}"
