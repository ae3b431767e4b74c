"""When two names are one person's.

Names that look the same are one name, whatever their spaces and their Unicode form. Names that differ in letter case
may be one person's or two people's: a build refuses them, and whatever keeps built sets apart takes them for one.
"""

import unicodedata
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError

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
    unusual = pc.match_substring_regex(names, r"[^!-~]|\.0$")
    plain = pc.replace_with_mask(names, unusual, pa.array(map(plain_name, names.filter(unusual).to_pylist()), "string"))
    keys = pc.utf8_lower(plain)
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
