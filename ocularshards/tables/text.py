"""The one reader of text tables, as people and spreadsheets save them: any common separator, titles, empty rows.

Every kind of table has the same rule for its header. A column that has a meaning's own name has that meaning.
Where there is none, a column with another usual name for it does, unless two could be meant.
"""

import csv
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import batched, chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from ocularshards.base.threads import map_ahead
from ocularshards.errors import OcularshardsError

MAX_BYTES = 4 << 30
FILE_HEADINGS = r"file(name|path)?|image(id|name|path)?|path|photo|source"
NUMBER = re.compile(r"[-+−]?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
# What tells a file's name from a word of a header or a title: a folder, an extension, or a code of digits and letters.
FILE_NAME = re.compile(r"[^\t;,|]*([/\\]|\.[a-z]{3,4}$|\d{3}[a-z]\d)[^\t;,|]*", re.IGNORECASE)
# Words, or a date, whose slashes are no folders.
_TITLE = re.compile(r" |^\d+/\d+/\d+$")
_HEAD_LINES = 200
_SEPARATORS = ("\t", ";", ",", "|", " ")
# The second is the fence around a table that was copied from a README.
_COMMENTS = ("# ", "```")
_PADDING = ' \t"\u00a0\ufeff'


def plain_header(cell: str) -> str:
    """Return a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", cell.lower())


def lines(path: Path) -> Iterator[str]:
    """Yield the lines of a text file, with an empty one in place of each comment."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise OcularshardsError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for a table.")
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(1 << 16):
                yield "\n" if line.lstrip().startswith(_COMMENTS) else line
    except UnicodeDecodeError:
        raise OcularshardsError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except OSError as error:
        raise OcularshardsError(f"Cannot read {path}: {error.strerror}.") from None


def _split(line: str, separator: str) -> list[str]:
    """Return the cells of a line by itself, up to the last that is filled. A stray quote hides none of them."""
    line = line.replace('"', "") if line.count('"') % 2 else line
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    return cells[: max((at for at, cell in enumerate(cells, 1) if cell), default=0)]


class TextTable:
    """A table that begins with its header, or else at the first line whose cells satisfy `is_row`.

    Attributes:
        header: The names of its columns, if it has any.
        first: Its first row, unless the table was found by its header.
        width: The number of its columns.
    """

    def __init__(
        self,
        path: Path,
        is_row: Callable[[list[str]], bool],
        expected: str,
        headings: Mapping[str, str] | None = None,
        required: int = 0,
    ):
        """Find the table.

        Args:
            path: The file.
            is_row: Whether these cells can only be a row of data.
            expected: What the file should hold, for the message where it does not.
            headings: For each meaning that a column can have, a pattern of its other names.
            required: How many of the first meanings a line must name to be known as the header.
        """
        self.path, self._headings = path, headings or {}
        self.header: list[str] = []
        self.first: list[str] = []

        def begins(line: str, separator: str) -> bool:
            return bool(cells := _split(line, separator)) and is_row(cells)

        head = list(islice(lines(path), _HEAD_LINES))
        filled = [(number, line) for number, line in enumerate(head) if line.strip()]
        rows = ((number, mark) for number, line in filled for mark in _SEPARATORS if begins(line, mark))
        start, separator = next(rows, (len(head), ""))
        if required and (found := self._find_header(filled, start, separator, required)):
            number, self._separator = found
            self._start, self.header = number + 1, _split(head[number], self._separator)
        elif separator:
            number, self._start, self._separator = start, start, separator
            self.first = _split(head[start], separator)
            self.header = self._header_above(head[:start])
        else:
            raise OcularshardsError(f"{path} does not begin as expected. It should hold {expected}.")
        # Empty cells at the end of the first line are columns too.
        written = next(csv.reader([head[number].strip(" \n")], delimiter=self._separator, skipinitialspace=True))
        self.width = max(len(self.header), len(self.first), len(written))
        self.header += [""] * (self.width - len(self.header)) if self.header else []

    def _find_header(
        self, filled: list[tuple[int, str]], start: int, known: str, required: int
    ) -> tuple[int, str] | None:
        """Return the line and the separator of a header above line `start`, whose separator may be `known`.

        A title may have the same words, but seldom as many cells as the line that follows.
        """
        ranks: dict[tuple[str, ...], tuple[tuple[bool, int], tuple[int, str]]] = {}
        for (number, line), (_, following) in zip(filled, [*filled[1:], *filled[-1:]], strict=True):
            for separator in (known or _SEPARATORS) if number < start else ():
                cells = _split(line, separator)
                if all(self._places(meaning, cells) for meaning in islice(self._headings, required)):
                    fits = len(_split(following, separator)) == len(cells) and not any(map(NUMBER.fullmatch, cells))
                    ranks.setdefault(tuple(cells), ((fits, self._meanings(cells)), (number, separator)))
        return max(ranks.values(), key=lambda each: each[0])[1] if ranks else None

    def _header_above(self, above: list[str]) -> list[str]:
        """Return a header of unknown names, if there is one. A mistyped first row passes for no header or title."""
        headers: list[list[str]] = []
        for number, line in enumerate(above, 1):
            cells = _split(line, self._separator)
            alike = list(zip(cells, self.first, strict=True)) if len(cells) == len(self.first) else []
            numbers = sum(all(map(NUMBER.fullmatch, pair)) for pair in alike)
            names = any(not _TITLE.search(pair[0]) and all(map(FILE_NAME.fullmatch, pair)) for pair in alike)
            if names or 2 * numbers >= len(self.first):
                raise OcularshardsError(
                    f"{self.path}, line {number}: {line.strip()!r} is neither a header nor a whole row."
                )
            # A header may also name columns that the first row leaves empty.
            fits = alike or (len(cells) > len(self.first) and self._separator != " ")
            if cells:
                headers.append(cells if fits and not any(map(NUMBER.fullmatch, cells)) else [])
        # A row of units may lie between the header and the data.
        return max(reversed(headers[-2:]), key=self._meanings, default=[])

    def _meanings(self, header: list[str]) -> int:
        return sum(bool(self._places(meaning, header)) for meaning in self._headings)

    def _places(self, meaning: str, header: list[str]) -> list[int]:
        names = list(enumerate(map(plain_header, header)))
        own = [at for at, name in names if name == plain_header(meaning)]
        return own or [at for at, name in names if name and re.fullmatch(self._headings[meaning], name)]

    def column(self, meaning: str) -> int | None:
        """Return the place of the column that has a meaning, or None where the header has none."""
        return self.only(self._places(meaning, self.header), meaning)

    def only(self, places: list[int], meaning: str) -> int | None:
        """Return the one among columns that may have a meaning, or None. Several are refused."""
        if len(places) > 1:
            either = " and ".join(repr(self.header[at]) for at in places)
            raise OcularshardsError(
                f"{self.path}: either of {either} may be the {meaning} column. Name only that one {meaning!r}."
            )
        return places[0] if places else None

    def batches(self, columns: list[int]) -> Iterator[list[pa.Array]]:
        """Yield the trimmed text of `columns`, in order, without empty rows and comments."""
        # The header comes again where tables were joined.
        unwanted = pa.array(["", "".join(self.header[at] for at in columns) if self.header else ""])

        def trimmed(batch: list[pa.Array]) -> list[pa.Array]:
            cells = [pc.utf8_trim(column, _PADDING) for column in batch]
            skipped = pc.or_(pc.equal(cells[0], "#"), pc.is_in(pc.binary_join_element_wise(*cells, ""), unwanted))
            for start in _COMMENTS:
                skipped = pc.or_(skipped, pc.starts_with(cells[0], start))
            return [column.filter(pc.invert(skipped)) for column in cells] if pc.any(skipped).as_py() else cells

        return map_ahead(trimmed, self._batches(columns))

    def read(self, columns: Mapping[str, int]) -> pa.Table:
        """Return the text of the columns at these places, under these names."""
        empty = [pa.array([], pa.string())] * len(columns)
        batches = chain([empty], self.batches(list(columns.values())))
        return pa.concat_tables(pa.table(cells, list(columns)) for cells in batches)

    def _batches(self, columns: list[int]) -> Iterator[list[pa.Array]]:
        """Use Arrow, which is ten times as fast, for as long as each line is a row with the same number of cells."""
        done, names = self._start, [str(number) for number in range(self.width)]
        try:
            reader = pyarrow.csv.open_csv(
                self.path,
                pyarrow.csv.ReadOptions(column_names=names, skip_rows=done, block_size=4 << 20),
                pyarrow.csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            for batch in reader:
                texts = (column.buffers()[2].to_pybytes() for column in batch.columns)
                if any(b"\n" in text or b"\r" in text for text in texts):
                    break
                yield [batch.column(number) for number in columns]
                done += len(batch)
            else:
                return
        except pa.ArrowInvalid:
            pass
        for rows in batched(self._rows(done), 1 << 15, strict=False):
            yield [pa.array([row[at] if at < len(row) else "" for row in rows], pa.string()) for at in columns]

    def _rows(self, skipped: int) -> Iterator[list[str]]:
        """Yield rows of any length. A value may have several lines, unless it holds as many separators as a row."""
        separator, number = self._separator, skipped + 1
        # A quote that is never closed takes in this last, empty row.
        rest = chain(islice(lines(self.path), skipped, None), ["\n", separator * self.width])
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True)
        try:
            for cells in reader:
                if any("\n" in cell and cell.count(separator) >= self.width - 1 for cell in cells):
                    raise csv.Error
                if any(map(str.strip, cells[self.width :])):
                    raise OcularshardsError(
                        f"{self.path}, line {number}: {len(cells)} cells, where the table has {self.width}. "
                        f"Put quotes around a value that holds {separator!r}."
                    )
                yield [cell.strip() for cell in cells]
                number = skipped + reader.line_num + 1
        except csv.Error:
            raise OcularshardsError(
                f"{self.path}, line {number}: a quote is opened and not closed on that line. Remove it, or close it."
            ) from None

    def numbers(self, cells: pa.Array, kind: pa.DataType, what: str) -> pa.Array:
        """Return cells as numbers, with a decimal point or comma. An empty cell is null."""
        try:
            return cells.cast(kind)
        except pa.ArrowInvalid:
            pass
        commas = cells.filter(pc.match_substring(cells, ","))
        if len(commas) and pc.any(pc.match_substring(cells, ".")).as_py():
            raise OcularshardsError(
                f"{self.path}: {what} has decimal points, and a comma in {commas[0].as_py()!r}. "
                "Save it without thousands separators."
            )
        absent = pc.is_in(pc.utf8_lower(cells), pa.array(["", "na", "n/a", "#n/a", "null", "none", "-"]))
        cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
        try:
            return pc.if_else(absent, None, cells).cast(pa.float64()).cast(kind)
        except pa.ArrowInvalid as error:
            value = re.search(r"'.*'", str(error))
            raise OcularshardsError(
                f"{self.path}: {what} holds {value[0] if value else error}, not a number."
            ) from None


def has(table: pa.Table, name: str) -> NDArray[np.bool_]:
    """Return which rows have a value in a column that the table may lack."""
    return np.asarray(pc.is_valid(table[name])) if name in table.column_names else np.zeros(len(table), bool)


def matrix(table: pa.Table, names: tuple[str, ...]) -> NDArray[np.float32]:
    """Return columns side by side, with NaN for what is absent."""
    values = np.full((len(table), len(names)), np.nan, np.float32)
    for number, name in enumerate(names):
        if name in table.column_names:
            values[:, number] = table[name]
    return values


def constant(value: str, rows: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [value])
