"""Lists of identities: the table that `overlap` writes, or a plain list of names."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from ocularshards.errors import OcularshardsError
from ocularshards.sources.readers.text_tables import TextTable, plain_header

HEADER = ("dataset", "identity", "other_dataset", "other_identity", "reason", "shared_photos", "similarity")
# A spreadsheet takes a cell that begins so for a formula. An apostrophe in front keeps it text.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    def cell(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([HEADER, *(map(cell, row) for row in rows)])
    return text.getvalue().encode()


def read_identities(path: Path) -> set[tuple[str | None, str]]:
    """Each with its data set's name, or None where the list gives none."""
    try:
        text = TextTable(path, lambda cells: "identity" in map(plain_header, cells), "")
        header = list(map(plain_header, text.first))
    except OcularshardsError:
        text = TextTable(path, lambda cells: len(cells) == 1 and bool(cells[0]), "a column identity, or a name a line")
        header = []
    columns: list[tuple[int | None, int]] = [] if header else [(None, 0)]
    found: set[tuple[str | None, str]] = set()
    for prefix in ("", "other"):
        if f"{prefix}identity" in header:
            dataset = header.index(f"{prefix}dataset") if f"{prefix}dataset" in header else None
            columns.append((dataset, header.index(f"{prefix}identity")))
    for dataset, identity in columns:
        for names, *datasets in text.batches([identity, *([] if dataset is None else [dataset])]):
            people = datasets[0].to_pylist() if datasets else [""] * len(names)
            found |= {(_text(each) or None, _text(name)) for each, name in zip(people, names.to_pylist(), strict=True)}
    headings = {text.first[identity] for _, identity in columns if header}
    return {(people, name) for people, name in found if name and name not in headings}


def _text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell
