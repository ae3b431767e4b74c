"""Who is in each file, and what else is known of it: from a user's table, or from the paths."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.sources.readers.photos import is_photo
from ocularshards.sources.readers.text_tables import FILE_HEADINGS, TextTable, plain_header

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
