"""Matching the names in a user's table to photos."""

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.sources.photos import EXTENSION


def tidy(names: pa.Array) -> pa.Array:
    """Names as a source has them: forward slashes and no extension."""
    names = pc.replace_substring(names, "\\", "/")
    if pc.any(pc.match_substring(names, ".")).as_py():
        names = pc.replace_substring_regex(pc.replace_substring_regex(names, EXTENSION, ""), r"^\./", "")
    return names


def find(names: pa.ChunkedArray, sources: pa.ChunkedArray) -> pa.ChunkedArray:
    """The place of each name among the distinct `sources`, or null.

    A name that matches nothing may still match one source but for case, Unicode form, or the folders in front.
    """
    found = pc.index_in(names, sources)
    if not found.null_count or pc.count_distinct(found).as_py() == len(sources):
        return found
    depth = min(2, (pc.min(pc.count_substring(sources, "/")).as_py() or 0) + 1)
    loose = _loose(sources, depth)
    counts = pc.value_counts(loose)
    shared = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    second = pc.index_in(_loose(names, depth), pc.if_else(pc.is_in(loose, shared), None, loose), skip_nulls=True)
    # A source that one name matches exactly is not also another name's.
    return pc.coalesce(found, pc.if_else(pc.is_in(second, found.drop_null()), None, second))


def _loose(names: pa.ChunkedArray, depth: int) -> pa.ChunkedArray:
    parts = pc.split_pattern(pc.utf8_reverse(pc.utf8_lower(pc.utf8_normalize(names, "NFD"))), "/", max_splits=depth)
    return pc.binary_join(pc.list_slice(parts, 0, depth), "/")
