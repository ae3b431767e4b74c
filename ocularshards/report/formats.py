"""Tables as plain text, and as Markdown, in a terminal and as LaTeX. Whatever is in a name stays text."""

import re
import shutil
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console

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
        """Return the table without those of these columns that have one value in all rows. The lead says those."""
        columns = [self.header.index(heading) for heading in headings]
        constant = [at for at in columns if len({row[at] for row in self.rows}) == 1]
        header, *rows = (
            [cell for at, cell in enumerate(row) if at not in constant] for row in (self.header, *self.rows)
        )
        said = [(self.header[at], self.rows[0][at]) for at in constant]
        lead = " ".join(f"{name.capitalize()}: {value}." for name, value in said if (name, value) != ("subset", "all"))
        return replace(self, header=header, rows=rows, labels=self.labels - len(constant), lead=lead)


def column_groups(widths: Sequence[float], labels: int, room: float, gap: float) -> list[list[int]]:
    """Return the columns of each part of a table that is split to fit `room`."""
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


@dataclass(frozen=True, slots=True)
class Document:
    title: str
    # The result and what it was measured on, in a few sentences.
    summary: Sequence[str]
    # The notes that affect trust, and the others.
    warnings: Sequence[str]
    remarks: Sequence[str]
    # The first is the result, and the second says what was evaluated.
    tables: Sequence[Table]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", " ".join(text.splitlines()))


def markdown(
    title: str,
    notes: Sequence[str],
    tables: Sequence[Table],
    *,
    summary: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> str:
    lines = [f"# {_markdown_text(title)}", ""]
    for paragraph in summary:
        lines += [_markdown_text(paragraph), ""]
    lines += [f"- **Warning:** {_markdown_text(text)}" for text in warnings]
    lines += [f"- Note: {_markdown_text(text)}" for text in notes]
    for table in tables:
        rule = [":--" if table.is_left(column) else "--:" for column in range(len(table.header))]
        header, *rows = (map(_markdown_text, row) for row in (table.header, *table.rows))
        lines += ["", f"## {_markdown_text(table.title)}", ""]
        lines += [_markdown_text(table.lead), ""] if table.lead else []
        lines += [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        lines += ["", table.caption] if table.caption else []
    return "\n".join(lines) + "\n"


_SPACES = 2
# A column of names or text is not wrapped to less than this, and a heading is not wrapped unless it is longer.
_NARROWEST, _HEADING = 12, 9


def print_report(document: Document) -> None:
    is_terminal = sys.stdout.isatty()
    console = Console(markup=False, emoji=False, highlight=False, width=shutil.get_terminal_size().columns)

    def say(text: str, style: str = "") -> None:
        # In a log, a sentence stays on one line, where it can be searched for.
        if text:
            console.print(printable(text), style=style, soft_wrap=not is_terminal)

    for number, paragraph in enumerate(document.summary):
        say(paragraph, "" if number else "bold")
    for text in document.warnings:
        say(f"Warning: {text}", "yellow")
    for each in document.tables:
        if each.in_terminal:
            console.print()
            say(each.title, "bold")
            say(each.lead)
            for number, part in enumerate(_parts(each, console.width)):
                console.print(*[""] * bool(number), part, crop=False)
            say(each.caption, "dim")
    console.print()
    for text in document.remarks:
        say(f"Note: {text}")


def _parts(whole: Table, room: int) -> Iterator[rich.table.Table]:
    """Yield a table for the terminal, in several parts where its columns do not fit. No number is wrapped."""
    header, *rows = ([printable(cell) for cell in row] for row in (whole.header, *whole.rows))
    wanted, least = [], []
    for at, heading in enumerate(header):
        cells = [row[at] for row in rows]
        wanted.append(max(1, min(cell_len(heading), _HEADING), *map(cell_len, [*heading.split(), *cells])))
        longest_word = max(map(cell_len, " ".join([heading, *cells]).split()), default=0)
        least.append(min(wanted[at], max(_NARROWEST, longest_word)) if whole.is_left(at) else wanted[at])
    for columns in column_groups(least, whole.labels, room, _SPACES):
        if columns[whole.labels] < len(header) - whole.optional:
            widths = {at: wanted[at] for at in columns}
            # Text is wrapped between its words, and only then within them.
            for floor in (least, [1] * len(least)):
                while sum(widths.values()) + _SPACES * (len(widths) - 1) > room and (
                    wide := [at for at in columns if whole.is_left(at) and widths[at] > floor[at]]
                ):
                    widths[max(wide, key=widths.__getitem__)] -= 1
            part = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
            for at, width in widths.items():
                part.add_column(
                    header[at], width=width, justify="left" if whole.is_left(at) else "right", overflow="fold"
                )
            for row in rows:
                part.add_row(*(row[at] for at in columns))
            yield part


_SYMBOLS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", '"': "''"}
    | {"²": "$^2$", "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "µ": r"$\mu$", "°": r"$^\circ$", "→": r"$\to$"}
    | {"“": "``", "”": "''", "‘": "`", "’": "'", "–": "--", "—": "---"}  # noqa: RUF001
    | {"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "Æ": r"\AE{}", "ł": r"\l{}", "Ł": r"\L{}"}
)
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_GREEK = re.compile(
    "GREEK (SMALL|CAPITAL) LETTER (GAMMA|DELTA|THETA|LAMDA|XI|PI|SIGMA|UPSILON|PHI|PSI|OMEGA)"
    "|GREEK (SMALL) LETTER (ALPHA|BETA|EPSILON|ZETA|ETA|IOTA|KAPPA|MU|NU|RHO|TAU|CHI)"
)
_LIGATURE = re.compile("(?<=-)(?=-)|(?<=[!?`])(?=`)|(?<=')(?=')")
_SETTINGS = r"\centering\footnotesize\setlength{\tabcolsep}{3pt}\setlength{\belowcaptionskip}{4pt}"
# In points, at \footnotesize: the text of an article, the space between columns, and the most for a column of names.
_PAGE, _GAP, _NAME, _LABEL, _TEXT = 345, 6, 92, 62, 120
_LINES = 44
# Computer Modern's at 8 pt, rounded up.
_WIDTHS = {2.9: " .,:;[]-ijl", 3.4: "()frst", 4.25: "0123456789acegoz/", 4.8: "bdhknpquvxy_", 8.8: "MW"}
_OTHER_WIDTH = 7.2


def latex(document: Document) -> str:
    """Return the tables as LaTeX. The summary and the notes are comments, escaped for use in a caption."""
    comments = [*document.summary, *(f"Warning: {text}" for text in document.warnings)]
    comments += [f"Note: {text}" for text in document.remarks]
    lines = [r"% Needs \usepackage{booktabs}.", *(f"% {_escaped(text)}" for text in comments)]
    count = 0
    for table in document.tables:
        for part, tabular in enumerate(_tabulars(table)):
            # The title says which faces these are, so every part has it.
            rest = ["Continued."] if part else [table.lead, table.caption]
            caption = " ".join([f"{table.title}, {document.title}.", *rest])
            lines += ["", r"\begin{table*}", _SETTINGS]
            lines += [rf"\caption{{{_breakable(caption, _PAGE / 4)}}}", *tabular, r"\end{table*}"]
            count += 1
            # LaTeX holds only so many tables that it has not placed yet.
            lines += [r"\clearpage"] if count % 16 == 0 else []
    return "\n".join(lines) + "\n"


def _tabulars(table: Table) -> Iterator[list[str]]:
    """Yield as many tabulars as it takes to fit the page. Each repeats the columns of names."""
    widths = _column_widths(table)

    def line(row: Sequence[str], columns: list[int], base: str) -> str:
        return " & ".join(_cell(row[at], widths[at], base, left=table.is_left(at)) for at in columns) + r" \\"

    for columns in column_groups(widths, table.labels, _PAGE - _GAP, _GAP):
        for rows in _pages(table.rows, widths):
            alignment = "".join("l" if table.is_left(at) else "r" for at in columns)
            head = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", line(table.header, columns, "b"), r"\midrule"]
            yield [*head, *(line(row, columns, "t") for row in rows), r"\bottomrule", r"\end{tabular}"]


def _column_widths(table: Table) -> list[float]:
    widths = []
    for column, heading in enumerate(table.header):
        width = max(map(_width, [*heading.split(), *(row[column] for row in table.rows)]))
        widths.append(max(width, min(_width(heading), 40)))
    if sum(widths) + _GAP * len(widths) <= _PAGE:
        return widths
    for column, heading in enumerate(table.header):
        if column < table.labels:
            most = _NAME if heading in ("model", "minus") else _LABEL
        else:
            most = _TEXT if table.is_text and len(table.header) > 2 else _PAGE - _NAME - 2 * _GAP
        widths[column] = min(widths[column], most)
    if (excess := sum(widths[: table.labels]) + max(widths[table.labels :]) + _GAP * (table.labels + 1) - _PAGE) > 0:
        shrink = 1 - excess / sum(widths[: table.labels])
        widths[: table.labels] = [width * shrink for width in widths[: table.labels]]
    return widths


def _pages(rows: Sequence[Sequence[str]], widths: Sequence[float]) -> list[list[Sequence[str]]]:
    pages: list[list[Sequence[str]]] = [[]]
    used = 0.0
    for row in rows:
        height = max(-(-_width(cell) // width) for cell, width in zip(row, widths, strict=True))
        if pages[-1] and used + height > _LINES:
            pages.append([])
            used = 0
        pages[-1].append(row)
        used += height
    return pages


def _cell(text: str, width: float, base: str, *, left: bool) -> str:
    if _width(text) <= width:
        return _escaped(text)
    ragged = r"\raggedright" if left else r"\raggedleft"
    return rf"\parbox[{base}]{{{width:.0f}pt}}{{{ragged}\strut {_breakable(text, width)}\strut}}"


def _breakable(text: str, width: float) -> str:
    """Return text in which a word that is too long for a line may be broken anywhere."""
    words = unicodedata.normalize("NFC", text).split()
    return " ".join(
        r"\hspace{0pt}".join(map(_character, word)) if _width(word) > width else _escaped(word) for word in words
    )


def _width(text: str) -> float:
    """Return no less than the width of the text, in points."""

    def of(character: str) -> float:
        if _character(character).startswith("{[}U+"):
            return 50
        if not character.isascii():
            return _OTHER_WIDTH
        return next((width for width, characters in _WIDTHS.items() if character in characters), _OTHER_WIDTH)

    return sum(map(of, text))


def _escaped(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    # TeX would join the likes of -- into one character.
    return "{}".join("".join(map(_character, part)) for part in _LIGATURE.split(text))


def _character(character: str) -> str:
    """Return a character as LaTeX. One that pdfLaTeX's usual fonts lack is given by its number in Unicode."""
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    if greek := _GREEK.fullmatch(unicodedata.name(character, "")):
        case, name = filter(None, greek.groups())
        name = name.lower().replace("lamda", "lambda")
        return f"$\\{name if case == 'SMALL' else name.capitalize()}$"
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"
