"""Files of pairs: two names a line, and perhaps whether they are one person."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.tables import TextTable

_GENUINE = ("1", "1.0", "1,0", "true", "yes", "same", "genuine")
_IMPOSTOR = ("0", "0.0", "0,0", "-1", "false", "no", "different", "impostor")
# What tells a name from a word of a header or a title.
_NAME = re.compile(r"[^\t;,|]*([/\\]|\.[a-z]{3,4}$|\d{3})[^\t;,|]*", re.IGNORECASE)


def read_pairs(path: Path) -> pa.Table:
    """`first` and `second` as written, dictionary-encoded, and `genuine` where the file has a third column."""

    def begins(cells: list[str]) -> bool:
        labelled = len(cells) > 2 and cells[2].lower() in _GENUINE + _IMPOSTOR
        return len(cells) > 1 and all(map(_NAME.fullmatch, cells[:2])) and (labelled or not any(cells[2:]))

    text = TextTable(path, begins, "lines of two names and, if you like, 1 for one person or 0 for two")
    labelled = len(text.first) > 2 and bool(text.first[2])
    tables = []
    for first, second, *labels in text.batches([0, 1, 2] if labelled else [0, 1]):
        columns = {"first": pc.dictionary_encode(first), "second": pc.dictionary_encode(second)}
        if labelled:
            words = pc.utf8_lower(labels[0])
            known = pc.is_in(words, pa.array(_GENUINE + _IMPOSTOR))
            if (row := pc.index(known, False).as_py()) >= 0:
                raise OcularshardsError(
                    f"{path}: the pair {first[row].as_py()} {second[row].as_py()} is marked "
                    f"{labels[0][row].as_py()!r}, not 1 or 0."
                )
            columns["genuine"] = pc.is_in(words, pa.array(_GENUINE))
        tables.append(pa.table(columns))
    return pa.concat_tables(tables).unify_dictionaries()
