"""Files of pairs: two names a line, and perhaps whether they are one person."""

import re
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.sources.readers.text_tables import TextTable

_GENUINE = ("1", "true", "yes", "same", "match", "genuine")
_IMPOSTOR = ("0", "-1", "false", "no", "different", "mismatch", "impostor")
# What tells a name from a word of a header or a title: a folder, an extension, or a code of digits and letters.
_NAME = re.compile(r"[^\t;,|]*([/\\]|\.[a-z]{3,4}$|\d{3}[a-z]\d)[^\t;,|]*", re.IGNORECASE)
_MARK_HEADER = re.compile(r"(is[_ ]?)?(same|genuine|match)([_ ]?person)?|label|target|mark|y", re.IGNORECASE)
_OTHER_HEADER = re.compile(r"|#|no\.?|row|index|(pair[_ ]?)?id|pair|fold|split|score|distance", re.IGNORECASE)


def _first_name(cells: list[str]) -> int | None:
    """The names may follow a row number or a mark."""
    return next((at for at in (0, 1) if len(cells) > at + 1 and all(map(_NAME.fullmatch, cells[at : at + 2]))), None)


def _mark_column(text: TextTable, names_at: int) -> list[int]:
    """One column or none. Without a header, it is the one after the names, or else the one before them."""
    others = [*range(names_at + 2, len(text.first)), *range(names_at)]
    if not text.header:
        return others[:1]
    marks = [at for at in others if _MARK_HEADER.fullmatch(text.header[at])]
    marks = marks or [at for at in others if not _OTHER_HEADER.fullmatch(text.header[at])]
    if len(marks) > 1:
        columns = " and ".join(repr(text.header[at]) for at in marks)
        raise OcularshardsError(f"{text.path}: either of {columns} may mark the pairs. Name only that one 'same'.")
    return marks


def _words(marks: pa.ChunkedArray) -> pa.Array:
    """In lower case, and with numbers like 1,0 and 1E+00 as whole ones."""

    def word(mark: str) -> str:
        with suppress(ValueError):
            return f"{float(mark.replace(',', '.')) + 0:.17g}"
        return mark.lower()

    encoded = marks.combine_chunks()
    return pa.array(map(word, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def read_pairs(path: Path) -> pa.Table:
    """`first` and `second` as written, dictionary-encoded, and `genuine` where the file marks its pairs."""
    expected = "lines of two names and, if you like, 1 for one person or 0 for two"
    text = TextTable(path, lambda cells: _first_name(cells) is not None, expected)
    text.refuse_above(lambda cells: any(cell in ("0", "1") or _NAME.fullmatch(cell) for cell in cells))
    at = _first_name(text.first) or 0
    mark = _mark_column(text, at)
    parts = [[pc.dictionary_encode(column) for column in cells] for cells in text.batches([at, at + 1, *mark])]
    table = pa.concat_tables(pa.table(part, ["first", "second", "mark"][: len(part)]) for part in parts)
    table = table.unify_dictionaries()
    words = _words(table["mark"]) if mark else None
    if words is None or pc.all(pc.equal(words, "")).as_py():
        return table.select(["first", "second"])
    if (row := pc.index(pc.is_in(words, pa.array(_GENUINE + _IMPOSTOR)), False).as_py()) >= 0:
        first, second, word = table.slice(row, 1).to_pylist()[0].values()
        raise OcularshardsError(f"{path}: the pair {first} {second} is marked {word!r}, not 1 or 0.")
    return table.set_column(2, "genuine", pc.is_in(words, pa.array(_GENUINE)))
