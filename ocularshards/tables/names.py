"""Names of photos and of people: when two are the same, and which photo a name in a table means.

Names that look the same are one name, whatever their spaces and their Unicode form. Names that differ in letter case
may be one person's or two people's: a build refuses them, and whatever keeps built sets apart takes them for one.
"""

import unicodedata
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError

_EXTENSIONS = ("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "tif", "tiff", "webp", "gif", "ppm", "pgm")
PHOTO_SUFFIXES = tuple(f".{extension}" for extension in _EXTENSIONS)
EXTENSION = rf"(?i)\.({'|'.join(_EXTENSIONS)})$"


def is_photo(name: str) -> bool:
    return name.lower().endswith(PHOTO_SUFFIXES) and not name.startswith(".")


def identity_of(sources: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the first part of each name, or "" for a photo that lies in no folder."""
    parts = pc.split_pattern(sources, "/", max_splits=1)
    return pc.if_else(pc.equal(pc.list_value_length(parts), 2), pc.list_element(parts, 0), "")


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


# Curly apostrophes become straight, and what has no width goes.
_SAME_LOOK = str.maketrans("\u2018\u2019", "''", "\0\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff")
# A spreadsheet's errors, in any language, and long numbers that it has rounded.
_DAMAGED = r"(?i)^(#\S+[!?]|###+|Err:\d+|\d([.,]\d+E\+\d+|E\+[1-9]\d))$"


def plain_name(name: str) -> str:
    """Return a name in the one form that all names of the same look have. pandas writes 17 as 17.0."""
    name = " ".join(unicodedata.normalize("NFKC", name.translate(_SAME_LOOK)).split())
    return whole if (whole := name.removesuffix(".0")).isdecimal() else name


def name_key(name: str) -> str:
    """Return what is equal for names that differ only in their form or their letter case."""
    return plain_name(name).lower()


def name_keys(names: pa.Array) -> pa.Array:
    """Return the `name_key` of each of many names."""
    return _respelt(names, name_key, pc.ascii_lower(names))


def _respelt(names: pa.Array, spelling: Callable[[str], str], usual: pa.Array) -> pa.Array:
    """Return each name's `spelling`, which for names in plain ASCII is known to be the `usual` one."""
    unusual = pc.match_substring_regex(names, r"[^!-~]|\.0$")
    return pc.replace_with_mask(usual, unusual, pa.array(map(spelling, names.filter(unusual).to_pylist()), "string"))


def refuse_damaged(names: pa.Array, where: str) -> None:
    """Refuse what a spreadsheet has left in place of a name."""
    if len(damaged := names.filter(pc.match_substring_regex(names, _DAMAGED))):
        raise OcularshardsError(
            f"{where} has the identity {damaged[0].as_py()!r}, which is a spreadsheet's error or a number that it has "
            "rounded. Enter the true names again, in a column that is formatted as text."
        )


def one_spelling(identities: pa.ChunkedArray, names: pa.Array, where: str) -> pa.ChunkedArray:
    """Return `identities` with one spelling for those of the distinct `names` that look the same.

    A name that has only one spelling keeps it, so that it matches what earlier sets and models have stored.
    """
    refuse_damaged(names, where)
    plain, keys = _respelt(names, plain_name, names), name_keys(names)
    firsts = plain.take(pc.index_in(keys, keys))
    if (at := pc.index(pc.equal(firsts, plain), False).as_py()) >= 0:
        raise OcularshardsError(
            f"{where} has the identities {firsts[at].as_py()!r} and {plain[at].as_py()!r}, which differ only in letter "
            "case. Spell them alike if they are one person, and otherwise rename one."
        )
    spelt = names.take(pc.coalesce(pc.index_in(plain, names), pc.index_in(plain, plain)))
    return identities if spelt.equals(names) else pc.coalesce(spelt.take(pc.index_in(identities, names)), identities)


def linked(pairs: Iterable[Sequence[int]], count: int) -> list[int]:
    """Return, for each of `count` things, the first that a chain of `pairs` links it to."""
    parents = list(range(count))

    def root(thing: int) -> int:
        while parents[thing] != thing:
            parents[thing] = parents[parents[thing]]
            thing = parents[thing]
        return thing

    for pair in pairs:
        first, second = sorted(map(root, pair))
        parents[second] = first
    return [root(thing) for thing in range(count)]
