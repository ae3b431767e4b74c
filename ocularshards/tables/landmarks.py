"""Tables of landmarks and of boxes, and joining them to photos."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ocularshards.base.threads import map_ahead
from ocularshards.cropping.geometry import BOX, LANDMARKS
from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.tables import names
from ocularshards.tables.names import identity_of
from ocularshards.tables.text import FILE_HEADINGS, NUMBER, TextTable, constant, matrix

# CelebA's names, whose left is the photo's.
_POINTS = ("lefteye", "righteye", "nose", "leftmouth", "rightmouth")
_OTHER_NAMES = dict(zip(LANDMARKS, (point + axis for point in _POINTS for axis in "xy"), strict=True))


def read_landmarks(path: Path) -> pa.Table:
    """Return `source`, the landmarks and their `origin`. The eyes are required; the nose and mouth may be absent."""
    if path.suffix.lower() == ".parquet":
        return _read_faces(path)
    table = _read_columns(path, LANDMARKS)
    return table.append_column("origin", constant("table", len(table)))


def read_boxes(path: Path) -> pa.Table:
    return _read_columns(path, BOX)


def _read_faces(path: Path) -> pa.Table:
    try:
        file = pq.ParquetFile(path)
        if absent := [name for name in ("source", *LANDMARKS[:4]) if name not in file.schema.names]:
            raise OcularshardsError(f"{path} has no column {absent[0]}, as a set's faces.parquet has.")
        table = file.read([name for name in ("source", *LANDMARKS, "origin", "score") if name in file.schema.names])
        kinds = [(name, pa.string() if name in ("source", "origin") else pa.float32()) for name in table.column_names]
        table = table.cast(pa.schema(kinds))
    except (OSError, pa.ArrowException) as error:
        raise OcularshardsError(f"Cannot read {path} as a Parquet table of landmarks: {error}") from None
    if "origin" not in table.column_names:  # Not a set's, so its names are as the user wrote them.
        table = table.set_column(0, "source", names.tidy(table["source"]))
        table = table.append_column("origin", constant("table", len(table)))
    return table.filter(pc.is_valid(table["p1x"]))


def _read_columns(path: Path, wanted: tuple[str, ...]) -> pa.Table:
    """Return `source` and those of the `wanted` columns that the table has. It must have the first four."""

    def is_row(cells: list[str]) -> bool:
        return len(cells) > 4 and all(NUMBER.fullmatch(cell) or cell.lower() == "nan" for cell in cells[1:])

    def parse(cells: list[pa.Array]) -> pa.Table:
        values = {
            name: text.numbers(column, pa.float32(), name.upper())
            for name, column in zip(list(columns)[1:], cells[1:], strict=True)
        }
        # A row with no numbers at all has no landmarks. One with some has bad ones.
        some = pa.array(np.any([pc.is_valid(column) for column in values.values()], axis=0), pa.bool_())
        numbers = {name: column.fill_null(np.nan) for name, column in values.items()}
        return pa.table({"source": names.tidy(cells[0]), **numbers}).filter(some)

    expected = "the header NAME_ID," + ",".join(wanted).upper()
    headings = {"NAME_ID": f"{FILE_HEADINGS}|name"} | {name: _OTHER_NAMES.get(name, "") for name in wanted}
    text, count = TextTable(path, is_row, expected, headings, 5), 0
    if not text.first:
        columns = {name: at for name in headings if (at := text.column(name)) is not None}
    elif sum(map(bool, text.header)) > 1:
        raise OcularshardsError(f"{path} has other names for its columns. It should hold {expected}.")
    else:
        count = len(text.first) - 1
        # Without a header, the columns are in the usual order: the eyes, then the nose, then the mouth.
        order = ["name", *wanted, "number 11"][: count + 1]
        columns = {name: at for at, name in enumerate(order)}
        if count not in (4, 6, 10, 11) or count >= len(order):
            raise _unknown_columns(path, count, expected)
    batches = list(map_ahead(parse, text.batches(list(columns.values()))))
    if not sum(map(len, batches)):
        raise OcularshardsError(f"{path} has a header and no rows.")
    table = pa.concat_tables(batches)
    return _without_class_or_score(table, path, expected) if count == 11 else table


def _without_class_or_score(table: pa.Table, path: Path, expected: str) -> pa.Table:
    """Of eleven numbers, drop a score from 0 to 1 after the landmarks, or a whole number before fractional ones."""
    has_score = bool(np.all(np.abs(table.column(11)) <= 1))
    are_whole = [not np.any(np.asarray(column) % 1) for column in table.columns[1:]]
    if not has_score and are_whole != [True, *[False] * 10]:
        raise _unknown_columns(path, 11, expected)
    return table.remove_column(11 if has_score else 1).rename_columns(["source", *LANDMARKS])


def _unknown_columns(path: Path, count: int, expected: str) -> OcularshardsError:
    return OcularshardsError(
        f"{path} has {count} numbers after each name, and no header to say which is which. "
        f"Add {expected}, with any other name for each column that is not one of those."
    )


def attach(photos: pa.Table, table: pa.Table, path: Path, absent: Status | None) -> pa.Table:
    """Return `photos` with the table's columns. Rows that match no photo get the status `absent`, or are left out."""
    found = np.asarray(names.find(table["source"], photos["source"]).fill_null(-1))
    matched = np.flatnonzero(found >= 0)
    if not len(matched):
        example = f"its first name is {table['source'][0].as_py()!r}" if len(table) else "it is empty"
        raise OcularshardsError(
            f"No row of {path} names a photo of the source: {example}, "
            f"and the first photo is {photos['source'][0].as_py()!r}."
        )
    rows = np.full(len(photos), -1)
    rows[found[matched]] = matched
    _refuse_conflicts(table, matched, rows[found[matched]], path)
    indices = pa.array(rows, mask=rows < 0)
    columns = map_ahead(lambda column: column.take(indices), table.columns[1:])
    for name, column in zip(table.column_names[1:], columns, strict=True):
        photos = photos.append_column(name, column)
    if absent is None or len(matched) == len(table):
        return photos
    rest = table.filter(found < 0)
    rest = rest.append_column("identity", identity_of(rest["source"]))
    rest = rest.append_column("status", pa.array(np.full(len(rest), absent, np.uint8)))
    return pa.concat_tables([photos, rest], promote_options="default")


def _refuse_conflicts(table: pa.Table, rows: np.ndarray, winners: np.ndarray, path: Path) -> None:
    repeated = rows != winners
    first, second = (matrix(table.take(part[repeated]), LANDMARKS + BOX) for part in (rows, winners))
    differing = rows[repeated][~np.isclose(first, second, atol=1e-3, equal_nan=True).all(axis=1)]
    if len(differing):
        raise OcularshardsError(f"{path} has two different rows for {table['source'][differing[0]].as_py()}.")
