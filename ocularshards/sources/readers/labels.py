"""Who is in each file, and what else is known of it: from a user's table, or from the paths."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.sources.readers.photos import is_photo
from ocularshards.sources.readers.text_tables import TextTable, plain_header

# Other names for the columns that have a meaning. One counts where the table has no column of the proper name.
_ALIASES = {
    "file": ("filename", "path", "filepath", "image", "imageid", "imagename", "imagepath", "photo", "source"),
    "identity": ("subject", "subjectid", "person", "personid", "label", "class", "classid", "id", "name"),
    "side": ("eye",),
    "face": (),
}
FILE_HEADERS = ("file", *_ALIASES["file"])
# How R, spreadsheets and databases write that a value is missing.
_MISSING = pa.array(["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"])
_MOST_COLUMNS = 256


def read_labels(path: Path) -> pa.Table:
    """Columns of text: `file`, any of `identity`, `side` and `face`, and the others by their headers."""

    def is_header(cells: list[str]) -> bool:
        return len(cells) > 1 and any(plain_header(cell) in FILE_HEADERS for cell in cells)

    def is_row(cells: list[str]) -> bool:
        return len(cells) > 1 and is_photo(cells[0].replace("\\", "/").rpartition("/")[2])

    expected = "a header with file and identity, or lines like 000001.jpg 17"
    try:
        # A title may have such a word too, and then a header with the proper names is further down.
        text = TextTable(path, lambda cells: {"file", "identity"} <= {*map(plain_header, cells)}, expected)
    except OcularshardsError:
        text = TextTable(path, lambda cells: is_header(cells) or is_row(cells), expected)
    has_header = is_header(text.first)
    if not has_header and (any(text.first[2:]) or text.header):
        raise OcularshardsError(f"{path} needs a header that names its columns, among them file and identity.")
    names = _column_names(text.first, path) if has_header else {0: "file", 1: "identity"}
    table = pa.concat_tables(pa.table(cells, list(names.values())) for cells in text.batches(list(names)))
    table = pa.table({name: pc.if_else(pc.is_in(table[name], _MISSING), "", table[name]) for name in names.values()})
    if has_header:
        # The header comes again where tables were joined.
        heading = text.first[next(at for at, name in names.items() if name == "file")]
        table = table.filter(pc.not_equal(table["file"], heading))
    if not len(table):
        raise OcularshardsError(f"{path} has a header and no rows.")
    if pc.any(pc.equal(table["file"], "")).as_py():
        row = table.filter(pc.equal(table["file"], "")).to_pylist()[0]
        raise OcularshardsError(f"{path} has a row without a file: {row}.")
    return table


def _column_names(header: list[str], path: Path) -> dict[int, str]:
    """By their place. A column without a header, such as a row number, is left out."""
    if len(header) > _MOST_COLUMNS:
        raise OcularshardsError(f"{path} has {len(header)} columns. The limit is {_MOST_COLUMNS}.")
    names = {at: cell for at, cell in enumerate(header) if cell}
    for meaning, aliases in _ALIASES.items():
        places = [at for at, cell in names.items() if plain_header(cell) == meaning]
        places = places or [at for at, cell in names.items() if plain_header(cell) in aliases]
        if len(places) > 1:
            either = " and ".join(repr(names[at]) for at in places)
            raise OcularshardsError(f"{path}: either of {either} may be the {meaning}. Name only that one {meaning!r}.")
        names |= dict.fromkeys(places, meaning)
    for name in names.values():
        if list(map(str.lower, names.values())).count(name.lower()) > 1:
            raise OcularshardsError(f"{path} has two columns named {name}.")
    return names


def match_pattern(pattern: str, files: list[str]) -> pa.Table:
    """A column for each named group, with a row for each file. It is empty where the pattern is not found."""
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
    return pa.table({name.lower() if name.lower() in _ALIASES else name: values for name, values in columns.items()})
