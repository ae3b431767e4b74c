"""Columns of Arrow tables, which may be absent."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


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
