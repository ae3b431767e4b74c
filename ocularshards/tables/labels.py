"""Tables that name people: who is in each file, and lists of identities."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError
from ocularshards.tables.names import is_photo, name_key, plain_name, refuse_damaged
from ocularshards.tables.text import FILE_HEADINGS, TextTable, plain_header

_PERSON = r"(identity|subject|person|participant|speaker|user|patient|individual|volunteer)(id|name|no|number|code)?"
# These are as often a row's number, a sex or an emotion.
_VAGUE = r"label|class(id)?|id|name"
# The attributes that nobody takes for the identity.
_NO_PERSON = (
    r"(sex|gender|age|race|ethnicity|session|device|camera|sensor|light(ing)?|pose|glasses|mask(ed)?|split|fold|date"
    r"|width|height|note|comment|remark)s?|row|index|unnamed\d+"
)
_HEADINGS = {"file": FILE_HEADINGS, "identity": f"{_PERSON}|{_VAGUE}", "side": "eye", "face": ""}
# How R, spreadsheets, databases and people write that a value is missing.
_MISSING = pa.array(["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "None", "\\N", "-", "?"])
_MOST_COLUMNS = 256


def read_labels(path: Path) -> pa.Table:
    """Return columns of text: `file`, any of `identity`, `side` and `face`, and the attributes as they are written."""

    def is_row(cells: list[str]) -> bool:
        return len(cells) > 1 and is_photo(cells[0].replace("\\", "/").rpartition("/")[2])

    text = TextTable(path, is_row, "a header with file and identity, or lines like 000001.jpg 17", _HEADINGS, 1)
    if text.first and (len(text.first) > 2 or all(text.header[:2] or [""])):
        raise OcularshardsError(f"{path} needs a header that names its columns, among them file and identity.")
    columns = {"file": 0, "identity": 1} if text.first else _columns(text)
    table = text.read(columns)
    for at, name in enumerate(columns):
        if name in _HEADINGS:
            table = table.set_column(at, name, pc.if_else(pc.is_in(table[name], _MISSING), "", table[name]))
    if not len(table):
        raise OcularshardsError(f"{path} has a header and no rows.")
    if pc.any(pc.equal(table["file"], "")).as_py():
        row = table.filter(pc.equal(table["file"], "")).to_pylist()[0]
        raise OcularshardsError(f"{path} has a row without a file: {row}.")
    if not text.first and "identity" in columns:
        _refuse_doubt(text, columns, table["identity"])
    return table


def _columns(text: TextTable) -> dict[str, int]:
    """Return the place of each column by its name. One without a header, such as a row number, is left out."""
    if text.width > _MOST_COLUMNS:
        raise OcularshardsError(f"{text.path} has {text.width} columns. The limit is {_MOST_COLUMNS}.")
    names = {at: cell for at, cell in enumerate(text.header) if cell}
    names |= {at: meaning for meaning in _HEADINGS if (at := text.column(meaning)) is not None}
    for name in names.values():
        if list(map(str.lower, names.values())).count(name.lower()) > 1:
            raise OcularshardsError(f"{text.path} has two columns named {name}.")
    return {name: at for at, name in names.items()}


def _refuse_doubt(text: TextTable, columns: dict[str, int], identities: pa.ChunkedArray) -> None:
    """Refuse a column with a vague name as the identity where another could be meant, or where it counts the rows."""
    heading = text.header[columns["identity"]]
    if not re.fullmatch(_VAGUE, plain_header(heading)):
        return
    attributes = {at: plain_header(name) for name, at in columns.items() if name not in _HEADINGS}
    others = [at for at, name in attributes.items() if not re.fullmatch(_NO_PERSON, name)]
    text.only(sorted([columns["identity"], *others]), "identity")
    counts = (pa.array(range(start, start + len(identities))).cast(pa.string()) for start in (0, 1))
    if len(identities) > 2 and any(identities.equals(pa.chunked_array([each])) for each in counts):
        raise OcularshardsError(
            f"{text.path}: {heading!r} only numbers the rows. Name the column that says who is who 'identity'."
        )


def match_pattern(pattern: str, files: list[str]) -> pa.Table:
    """Return a column for each named group, with a row for each file. It is empty where the pattern is not found."""
    try:
        # Most other tools write a named group as (?<name>...).
        expression = re.compile(re.sub(r"(?<!\\)\(\?<(?=[A-Za-z_])", "(?P<", pattern))
    except re.error as error:
        raise OcularshardsError(f"--pattern is no regular expression: {error}.") from None
    if not expression.groupindex:
        raise OcularshardsError(r"--pattern has no named group, as in (?P<identity>\w+)_\d+.")
    columns: dict[str, list[str]] = {name: [] for name in expression.groupindex}
    for file in files:
        found = expression.search(file)
        for name, values in columns.items():
            values.append((found[name] if found else None) or "")
    if not any(any(values) for values in columns.values()):
        raise OcularshardsError(f"--pattern is found in no file's path. The first is {files[0]}.")
    return pa.table({name.lower() if name.lower() in _HEADINGS else name: values for name, values in columns.items()})


# A data set's name, and a person's name in it.
Identity = tuple[str, str]
# A list with more names that are not there was made for other data too. Those are not taken for slips of the pen.
_MOST_SLIPS = 10
_SIDES = ("", "other_")
_COLUMNS = ("identity", "dataset", "other_identity", "other_dataset")
HEADER = ("dataset", "identity", "other_dataset", "other_identity", "reason", "shared_photos", "similarity")
# A spreadsheet takes a cell that begins so for a formula. An apostrophe in front keeps it text.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    def cell(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([HEADER, *(map(cell, row) for row in rows)])
    return text.getvalue().encode()


def listed_identities(path: Path, identities: Collection[Identity]) -> set[Identity]:
    """Return those of the (data set, name) pairs that a file lists.

    A list may name people who are not there. It is refused where it seems to mean someone whom it does not name.
    """
    datasets = {name_key(dataset) for dataset in {dataset for dataset, _ in identities}}

    @cache
    def by(spelling: Callable[[str], str]) -> defaultdict[str, list[Identity]]:
        found = defaultdict(list)
        for identity in identities:
            found[spelling(identity[1])].append(identity)
        return found

    def named(dataset: str, name: str) -> list[Identity]:
        """Return whom a name means. A looser spelling counts only where nobody has the name as it is written."""

        def matches(spelling: Callable[[str], str]) -> list[Identity]:
            found = by(spelling)[spelling(name)]
            return [each for each in found if not dataset or name_key(each[0]) == name_key(dataset)]

        if found := matches(plain_name):
            return found
        found = matches(_as_saved)
        # A spreadsheet saves 007 as 7, and never 7 as 007.
        if len({each for _, each in found}) == 1 and not re.fullmatch(r"0\d+", name):
            return found
        if doubtful := found or matches(_letters):
            raise _in_doubt(path, name, [each for _, each in doubtful])
        return []

    listed, absent = set[Identity](), []
    for row in _rows(path, datasets):
        # A row from `overlap` also names the person in the other data set, which need not be here.
        found = [each for side in row for each in named(*side)]
        listed.update(found)
        if found:
            continue
        absent.append(row[0])
        for dataset, name in row if datasets.isdisjoint(name_key(each) for each, _ in row) else ():
            if known := by(_as_saved)[_as_saved(name)]:
                raise OcularshardsError(
                    f"{path} lists {name!r} of {dataset!r}, and the training data has no data set of that name. "
                    f"Write {known[0][0]!r} if that is meant, or else delete the row."
                )
    if absent and not listed:
        (dataset, name), (own_dataset, own_name) = absent[0], next(iter(identities))
        raise OcularshardsError(
            f"{path} names no identity of the training data. It has {name!r}{f' of {dataset}' if dataset else ''}, "
            f"and the training data has the likes of {own_name!r} of {own_dataset}."
        )
    for _, name in absent if len(absent) <= _MOST_SLIPS else ():
        # A name with other digits is another person's, however near it is.
        if near := get_close_matches(name, [each for _, each in by(_digits)[_digits(name)]], cutoff=0.75):
            raise _in_doubt(path, name, near)
    if absent:
        log.warning("%s has %d name(s) that are not in the training data, such as %r.", path, len(absent), absent[0][1])
    return listed


def _rows(path: Path, datasets: Collection[str]) -> list[list[Identity]]:
    """Return the one or two identities of each row. A data set that is not given is empty."""
    expected = "a column identity, or a name a line"
    try:
        text = TextTable(path, lambda cells: False, expected, dict.fromkeys(_COLUMNS, ""), 1)
    except OcularshardsError:
        text = TextTable(path, lambda cells: len(cells) == 1, expected)
    columns = (
        {"identity": 0} if text.first else {name: at for name in _COLUMNS if (at := text.column(name)) is not None}
    )
    others = {str(at): at for at in range(text.width) if at not in columns.values()}
    table = text.read(columns | others)
    for name, at in others.items() if text.header and "dataset" not in columns else ():
        if any(name_key(cell) in datasets for cell in pc.unique(table[name]).to_pylist()):
            raise OcularshardsError(f"{path}: the column {text.header[at]!r} names data sets. Name it 'dataset'.")
    rows = [
        [(_text(row.get(f"{side}dataset", "")), _text(name)) for side in _SIDES if (name := row.get(f"{side}identity"))]
        for row in table.to_pylist()
    ]
    refuse_damaged(pa.array([name for row in rows for _, name in row], pa.string()), str(path))
    return [row for row in rows if row]


def _in_doubt(path: Path, name: str, names: list[str]) -> OcularshardsError:
    either = " or ".join(map(repr, names))
    return OcularshardsError(f"{path} lists {name!r}, which may mean {either}. Write it so, or delete it.")


def _digits(name: str) -> str:
    return re.sub(r"\D", "", name)


def _as_saved(name: str) -> str:
    """Return a name in any letter case, and a number without the zeros that a spreadsheet drops or adds."""
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", name_key(name))


def _letters(name: str) -> str:
    """Return a name without its accents, spaces and punctuation."""
    return plain_header(unicodedata.normalize("NFKD", name))


def _text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell
