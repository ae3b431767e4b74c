"""A table, as plain text that each format escapes in its own way, and how its numbers are written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

METRIC_NAMES = {"cosine": "cosine", "chi2": "χ²"}


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    # How many columns, from the left, name a row. Each part of a table that is split repeats them.
    labels: int = 1
    # How to read it. Markdown takes this as it is, so it holds no text of the user's.
    caption: str = ""
    in_terminal: bool = True
    # What holds for all rows.
    lead: str = ""
    # Whether the other columns hold text, which may be wrapped, rather than numbers.
    is_text: bool = False
    # How many columns, from the right, a terminal leaves out where it has no room for them.
    optional: int = 0

    def is_left(self, column: int) -> bool:
        return self.is_text or column < self.labels

    def without_constant(self, *headings: str) -> Table:
        """Of these columns of labels, those with one value in all rows are said once, in the lead."""
        columns = [self.header.index(heading) for heading in headings]
        constant = [at for at in columns if len({row[at] for row in self.rows}) == 1]
        header, *rows = (
            [cell for at, cell in enumerate(row) if at not in constant] for row in (self.header, *self.rows)
        )
        said = [(self.header[at], self.rows[0][at]) for at in constant]
        lead = " ".join(f"{name.capitalize()}: {value}." for name, value in said if (name, value) != ("subset", "all"))
        return replace(self, header=header, rows=rows, labels=self.labels - len(constant), lead=lead)


def column_groups(widths: Sequence[float], labels: int, room: float, gap: float) -> list[list[int]]:
    """The columns of each part of a table that is split to fit `room`."""
    groups: list[list[int]] = []
    for column in range(labels, len(widths)):
        if not groups or sum(widths[each] + gap for each in groups[-1]) + widths[column] > room:
            groups.append(list(range(labels)))
        groups[-1].append(column)
    return groups


def percent(value: float | None, interval: Sequence[float] | None = None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:{sign}.2f}" + (f" {brackets(interval, sign)}" if interval else "")


def brackets(interval: Sequence[float], sign: str = "") -> str:
    return f"[{interval[0]:{sign}.2f}, {interval[1]:{sign}.2f}]"


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
