"""The files that people read: tables, figures, and one page that holds them all."""

import base64
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from ocularshards.evaluation.report import figures, markdown
from ocularshards.evaluation.report.latex import latex
from ocularshards.evaluation.report.tables import METRIC_NAMES, Table
from ocularshards.evaluation.results import Findings, Mistake
from ocularshards.files import publish
from ocularshards.shards.shardset import ShardSet


def write_report(
    out: Path, title: str, notes: Sequence[str], tables: Sequence[Table], findings: Findings, pictures: ShardSet | None
) -> None:
    publish(out / "results.md", markdown.markdown(title, notes, tables).encode())
    publish(out / "results.tex", latex(title, notes, tables).encode())
    shown = []
    # A name in a script that the font lacks gets boxes in the figures, and is right in the tables.
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        for plot in figures.plots(findings):
            pdf, svg = io.BytesIO(), io.BytesIO()
            plot.figure.savefig(pdf, format="pdf")
            publish(out / "figures" / f"{plot.name}.pdf", pdf.getvalue())
            # The first save has laid it out.
            plot.figure.set_layout_engine("none")
            plot.figure.savefig(svg, format="svg")
            shown.append({"name": plot.name, "caption": plot.caption, "source": _embedded("svg+xml", svg.getvalue())})
    mistakes = {} if pictures is None else {model: _pictures(own, pictures) for model, own in findings.mistakes.items()}
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("page.html").render(
        title=title, notes=notes, tables=tables, figures=shown, mistakes=mistakes
    )
    publish(out / "report.html", page.encode())


def _embedded(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _pictures(mistakes: Sequence[Mistake], shards: ShardSet) -> list[dict[str, Any]]:
    sources = shards.index("source")["source"]
    return [
        {
            "genuine": mistake.genuine,
            "score": f"{METRIC_NAMES[mistake.metric]} {mistake.score:.4g}",
            "sides": [
                (sources[rows[0]].as_py(), [_embedded("jpeg", jpeg) for jpeg in shards.jpegs(rows)])
                for rows in mistake.sides
            ],
        }
        for mistake in mistakes
    ]
