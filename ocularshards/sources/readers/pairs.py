"""Files of pairs: two names a line, and perhaps whether they are one person and their fold. Or LFW's pairs.txt."""

import re
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.sources.readers.numbered_pairs import read_numbered_pairs
from ocularshards.sources.readers.text_tables import TextTable

_GENUINE = ("1", "true", "yes", "same", "match", "genuine")
_IMPOSTOR = ("0", "-1", "false", "no", "different", "mismatch", "impostor")
# What tells a name from a word of a header or a title: a folder, an extension, or a code of digits and letters.
_NAME = re.compile(r"[^\t;,|]*([/\\]|\.[a-z]{3,4}$|\d{3}[a-z]\d)[^\t;,|]*", re.IGNORECASE)
_MARK_HEADER = re.compile(r"(is[_ ]?)?(same|genuine|match)([_ ]?person)?|label|target|mark|y", re.IGNORECASE)
_FOLD_HEADER = re.compile(r"fold([_ ]?(id|no|number|index))?", re.IGNORECASE)
_OTHER_HEADER = re.compile(r"|#|no\.?|row|index|(pair[_ ]?)?id|pair|fold.*|split|score|distance", re.IGNORECASE)


def _first_name(cells: list[str]) -> int | None:
    """The names may follow a row number, a fold or a mark."""
    return next((at for at in range(len(cells) - 1) if all(map(_NAME.fullmatch, cells[at : at + 2]))), None)


def _mark_column(text: TextTable, names_at: int) -> list[int]:
    """One column or none. Without a header, it is the one after the names, or else the one before them."""
    others = [*range(names_at + 2, len(text.first)), *range(names_at)]
    if not text.header:
        if sum(bool(cell) for cell in text.first[names_at + 2 :]) > 1 and text.first[names_at + 3].isdecimal():
            raise OcularshardsError(
                f"{text.path} has several numbers after the names. Add a header, such as: first second same fold"
            )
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
    """`first` and `second` as written, dictionary-encoded, and `genuine` and `fold` where the file has those."""
    if (numbered := read_numbered_pairs(path)) is not None:
        return numbered
    expected = "lines of two names and, if you like, 1 for one person or 0 for two"
    text = TextTable(path, lambda cells: _first_name(cells) is not None, expected)
    text.refuse_above(lambda cells: any(cell in ("0", "1") or _NAME.fullmatch(cell) for cell in cells))
    at = _first_name(text.first) or 0
    mark = _mark_column(text, at)
    fold = [number for number, cell in enumerate(text.header) if _FOLD_HEADER.fullmatch(cell)][:1]
    names = ["first", "second", *["mark"] * len(mark), *["fold"] * len(fold)]
    parts = [[pc.dictionary_encode(column) for column in cells] for cells in text.batches([at, at + 1, *mark, *fold])]
    table = pa.concat_tables(pa.table(part, names) for part in parts).unify_dictionaries()
    pairs = table.select(["first", "second"])
    words = _words(table["mark"]) if mark else None
    if words is not None and not pc.all(pc.equal(words, "")).as_py():
        _refuse_others(table, "mark", pc.is_in(words, pa.array(_GENUINE + _IMPOSTOR)), path, "marked {!r}, not 1 or 0")
        pairs = pairs.append_column("genuine", pc.is_in(words, pa.array(_GENUINE)))
    if fold:
        folds = _words(table["fold"])
        _refuse_others(table, "fold", pc.not_equal(folds, ""), path, "in no fold")
        pairs = pairs.append_column("fold", folds.dictionary_encode().indices)
    return pairs


def _refuse_others(table: pa.Table, column: str, valid: pa.Array, path: Path, problem: str) -> None:
    at = pc.index(valid, False).as_py()
    if at >= 0:
        row = table.slice(at, 1).to_pylist()[0]
        raise OcularshardsError(f"{path}: the pair {row['first']} {row['second']} is {problem.format(row[column])}.")
