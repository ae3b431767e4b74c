"""Tables as Markdown and as LaTeX. Whatever is in a name stays text."""

import re
from collections.abc import Sequence

from ocularshards.evaluation.report.tables import Table

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
    | {"χ": r"$\chi$", "²": "$^2$", "±": r"$\pm$", "“": "``", "”": "''"}
)


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", " ".join(text.splitlines()))


def markdown(title: str, notes: Sequence[str], tables: Sequence[Table]) -> str:
    lines = [f"# {_markdown_text(title)}", "", *(f"- Note: {_markdown_text(note)}" for note in notes)]
    for table in tables:
        rule = [":--" if column < table.labels else "--:" for column in range(len(table.header))]
        header, *rows = (map(_markdown_text, row) for row in (table.header, *table.rows))
        lines += ["", f"## {table.title}", "", *(f"| {' | '.join(row)} |" for row in (header, rule, *rows))]
        lines += ["", table.caption] if table.caption else []
    return "\n".join(lines) + "\n"


def latex(title: str, notes: Sequence[str], tables: Sequence[Table]) -> str:
    """The notes go into the first caption, so that they travel with the numbers."""
    lines = [r"% Needs \usepackage{booktabs}."]
    for number, table in enumerate(tables):
        caption = " ".join([f"{table.title}, {title}.", table.caption, *(() if number else notes)])
        header, *rows = (
            " & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in (table.header, *table.rows)
        )
        columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
        lines += ["", r"\begin{table*}", r"\centering\small", rf"\caption{{{caption.strip().translate(_LATEX)}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        lines += [r"\end{tabular}", r"\end{table*}"]
    return "\n".join(lines) + "\n"
