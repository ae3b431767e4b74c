"""Files of pairs, in three forms.

- Two names a line, and perhaps whether they are one person and their fold.
- LFW's, with `Name 1 4` for one person and `Name 1 Other 2` for two. Its first line gives the folds and the pairs of
  each kind in a fold, or the pairs alone.
- CALFW's and CPLFW's, with two lines of a name and a number to a pair. The number is 0 for two people.
"""

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError
from ocularshards.tables.text import FILE_NAME, NUMBER, TextTable, lines, plain_header

_GENUINE = ("1", "true", "yes", "same", "match", "genuine")
_IMPOSTOR = ("0", "false", "no", "different", "mismatch", "impostor")
_HEADINGS = {
    "first": "",
    "second": "",
    "same": r"(is)?(same|genuine|match)(person)?|label|target|mark|y",
    "fold": r"fold(id|no|number|index)",
}
_NO_MARK = re.compile(r"no|row|index|unnamed\d+|(pair)?id|pair|fold.*|split|score|distance")
_PERSON = r"(?!\d+ )([^\s/\\]+)"
_NUMBERED = re.compile(rf"{_PERSON} (\d{{1,4}}) (?:{_PERSON} )?(\d{{1,4}})")
_FOLDS = 10


def read_pairs(path: Path) -> pa.Table:
    """Return `first` and `second` as written, dictionary-encoded, and `genuine` and `fold` where the file has those."""
    head = [line for line in map(_spaced, islice(lines(path), 20)) if line]
    if sum(bool(_NUMBERED.fullmatch(line)) for line in head) >= max(2, len(head) / 3):
        return _numbered_pairs(path)
    expected = "lines of two names and, if you like, 1 for one person or 0 for two"
    text = TextTable(path, lambda cells: _first_name(cells) is not None or _is_half(cells), expected, _HEADINGS, 2)
    if _is_half(text.first):
        return _two_line_pairs(text)
    columns = _columns(text)
    parts = [
        pa.table(list(map(pc.dictionary_encode, cells)), [*columns]) for cells in text.batches([*columns.values()])
    ]
    if not sum(map(len, parts)):
        raise OcularshardsError(f"{path} has a header and no rows.")
    table = pa.concat_tables(parts).unify_dictionaries()
    pairs = table.select(["first", "second"])
    if "same" in columns and not pc.all(pc.equal(marks := _words(table["same"]), "")).as_py():
        _refuse_others(table, "same", pc.is_in(marks, pa.array(_GENUINE + _IMPOSTOR)), path, "marked {!r}, not 1 or 0")
        pairs = pairs.append_column("genuine", pc.is_in(marks, pa.array(_GENUINE)))
    if "fold" in columns:
        folds = _words(table["fold"])
        _refuse_others(table, "fold", pc.not_equal(folds, ""), path, "in no fold")
        pairs = pairs.append_column("fold", folds.dictionary_encode().indices)
    return pairs


def _first_name(cells: list[str]) -> int | None:
    """Return where two names begin. They may follow a row number, a fold or a mark."""
    return next((at for at in range(len(cells) - 1) if all(map(FILE_NAME.fullmatch, cells[at : at + 2]))), None)


def _columns(text: TextTable) -> dict[str, int]:
    """Return the places of the names, and of any mark and fold."""
    columns = {name: at for name in _HEADINGS if (at := text.column(name)) is not None}
    if (at := _first_name(text.first)) is not None:
        columns = {"first": at, "second": at + 1} | {
            name: columns[name] for name in ("same", "fold") if name in columns
        }
    after = range(max(columns["first"], columns["second"]) + 1, text.width)
    others = [at for at in (*after, *range(after.start)) if at not in columns.values()]
    if sum(map(bool, text.header)) < 2:
        # The mark is the column after the names, or else the one before them.
        filled = [at for at in others if any(text.first[at : at + 1])]
        if len(rest := text.first[after.start :]) > 1 and rest[0] and rest[1].isdecimal():
            raise OcularshardsError(
                f"{text.path} has several numbers after the names. Add a header, such as: first second same fold"
            )
        mark = next(iter(filled or others), None)
    elif (mark := columns.get("same")) is None:
        headings = {at: plain_header(text.header[at]) for at in others}
        named = [at for at, name in headings.items() if name and not _NO_MARK.fullmatch(name)]
        mark = text.only(named or [at for at in after if headings.get(at) == ""][:1], "same")
    return columns if mark is None else columns | {"same": mark}


def _words(marks: pa.ChunkedArray) -> pa.Array:
    """Return marks in lower case, with numbers like 1,0 and 1E+00 as whole ones."""

    def word(mark: str) -> str:
        with suppress(ValueError):
            return f"{float(mark.replace(',', '.')) + 0:.17g}"
        return mark.lower()

    encoded = pc.dictionary_encode(marks).combine_chunks()
    return pa.array(map(word, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _refuse_others(table: pa.Table, column: str, valid: pa.Array, path: Path, problem: str) -> None:
    at = pc.index(valid, False).as_py()
    if at >= 0:
        row = table.slice(at, 1).to_pylist()[0]
        raise OcularshardsError(f"{path}: the pair {row['first']} {row['second']} is {problem.format(row[column])}.")


def _is_half(cells: list[str]) -> bool:
    return len(cells) == 2 and bool(FILE_NAME.fullmatch(cells[0]) and NUMBER.fullmatch(cells[1]))


def _two_line_pairs(text: TextTable) -> pa.Table:
    """Read CALFW's form. Where the first half is genuine, each of ten folds has the next tenth of both halves."""
    names, marks = text.read({"name": 0, "mark": 1}).columns
    if len(names) % 2:
        raise OcularshardsError(f"{text.path} has one name a line, and {len(names):,} lines. A pair takes two of them.")
    firsts, numbers = np.arange(0, len(names), 2), _words(marks)
    written = pc.binary_join_element_wise(marks.take(firsts), marks.take(firsts + 1), " and ")
    table = pa.table({"first": names.take(firsts), "second": names.take(firsts + 1), "marks": written})
    is_zero = np.asarray(pc.equal(numbers, "0")).reshape(-1, 2)
    valid = np.asarray(pc.ascii_is_decimal(numbers)).reshape(-1, 2).all(axis=1) & (is_zero[:, 0] == is_zero[:, 1])
    _refuse_others(table, "marks", pa.array(valid), text.path, "marked {}, not 0 on both lines or above 0 on both")
    genuine, half = ~is_zero[:, 0], len(table) // 2
    pairs = _table(table["first"], table["second"], genuine)
    if len(table) % (2 * _FOLDS) or not genuine[:half].all() or genuine[half:].any():
        return pairs
    return pairs.append_column("fold", pa.array(np.arange(len(table), dtype=np.int32) % half // (half // _FOLDS)))


def _spaced(line: str) -> str:
    """Return a line with single spaces between its cells. pandas writes 4 as 4.0 in a column that has gaps."""
    return " ".join(re.sub(r"^(\d+)\.0$", r"\1", cell) for cell in re.split(r'[\s,;|"]+', line)).strip()


def _numbered_pairs(path: Path) -> pa.Table:
    """Read LFW's form, whose rows have three cells or four."""
    rows, counts = list[tuple[str, str, bool]](), list[int]()
    for number, line in enumerate(map(_spaced, lines(path)), 1):
        if found := _NUMBERED.fullmatch(line):
            name, photo, other, other_photo = found.groups()
            rows.append((_photo(name, photo), _photo(other or name, other_photo), other in (None, name)))
        elif not rows and re.fullmatch(r"\d{1,9}( \d{1,9})?", line):
            counts = list(map(int, line.split()))
        elif rows and line and not line.startswith("#"):
            raise OcularshardsError(f"{path}, line {number}: {line!r} is not `Name 1 4` or `Name 1 Other 2`.")
    table = _table(*map(pa.array, zip(*rows, strict=True)))
    if not counts:
        log.warning("%s has no first line such as `10 300`, so its pairs have no folds and get no accuracy.", path)
        return table
    folds, each = counts[0] if len(counts) == 2 else 1, 2 * counts[-1]
    if folds * each != len(rows):
        raise OcularshardsError(f"{path} has {len(rows):,} pairs, and its first line promises {folds * each:,}.")
    return table.append_column("fold", pa.array(np.arange(len(rows), dtype=np.int32) // each)) if folds > 1 else table


def _photo(name: str, number: str) -> str:
    return f"{name}/{name}_{int(number):04d}"


def _table(first: pa.Array, second: pa.Array, genuine: pa.Array) -> pa.Table:
    return pa.table({"first": first.dictionary_encode(), "second": second.dictionary_encode(), "genuine": genuine})
