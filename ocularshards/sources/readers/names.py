"""Matching the names in a user's table to photos."""

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.sources.readers.photos import EXTENSION, identity_of


def tidy(names: pa.Array) -> pa.Array:
    """Return names as a source has them: forward slashes and no extension."""
    names = pc.replace_substring(names, "\\", "/")
    if pc.any(pc.match_substring(names, ".")).as_py():
        names = pc.replace_substring_regex(pc.replace_substring_regex(names, EXTENSION, ""), r"^\./", "")
    return names


def find(names: pa.ChunkedArray, sources: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the place of each name among the distinct `sources`, or null.

    Names may be written as the sources are, or as files. One that matches nothing may still match one source but for
    case, Unicode form, or folders in front of the whole source.
    """
    found = pc.index_in(names, sources)
    if not found.null_count or pc.count_distinct(found).as_py() == len(sources):
        return found
    # With both 01.jpg and 01.jpg.jpg in a folder, the name 01.jpg means what the table's other names suggest.
    as_files = pc.index_in(tidy(names), sources)
    found = _fill(as_files, found) if as_files.null_count < found.null_count else _fill(found, as_files)
    if not found.null_count:
        return found
    folded = _fold(sources)
    counts = pc.value_counts(folded)
    shared = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    distinct = pc.if_else(pc.is_in(folded, shared), None, folded)
    people = pc.unique(identity_of(folded))
    parts = pc.split_pattern(pc.utf8_reverse(_fold(names)), "/")
    # The longest match first, so that ann/day1/3 is not taken for day1/3.
    for depth in sorted(pc.unique(pc.count_substring(folded, "/")).to_pylist(), reverse=True):
        ending, before = (_joined(parts, *ends) for ends in ((0, depth + 1), (depth + 1, depth + 2)))
        # After another person's folder, it is that person's photo.
        own = pc.or_(pc.equal(before, ""), pc.invert(pc.is_in(before, people)))
        found = _fill(found, pc.index_in(pc.if_else(own, ending, None), distinct, skip_nulls=True))
    return found


def _fill(found: pa.ChunkedArray, others: pa.ChunkedArray) -> pa.ChunkedArray:
    """Fill the gaps in `found`, but not with a source that another name matches already."""
    return pc.coalesce(found, pc.if_else(pc.is_in(others, found.drop_null()), None, others))


def _fold(names: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_lower(pc.utf8_normalize(tidy(names), "NFKD"))


def _joined(reversed_parts: pa.ChunkedArray, start: int, stop: int) -> pa.ChunkedArray:
    return pc.utf8_reverse(pc.binary_join(pc.list_slice(reversed_parts, start, stop), "/"))
