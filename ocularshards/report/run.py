"""An evaluation from start to end: it is measured, and then written as results.json, tables, figures and a page."""

import base64
import io
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import numpy as np

from ocularshards.base.files import StrPath, guard_output, local_path, locked, publish
from ocularshards.base.records import encode
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation import protocols
from ocularshards.evaluation.analysis import WEIGHTS
from ocularshards.evaluation.calibration import calibrate
from ocularshards.evaluation.candidates import Candidate, Experiment, gather
from ocularshards.evaluation.identification import evaluate_identification
from ocularshards.evaluation.results import (
    FEWEST_SUBJECTS,
    Findings,
    Mistake,
    Note,
    Severity,
    in_order,
    merged,
    places,
)
from ocularshards.evaluation.trials import METRICS
from ocularshards.evaluation.verification import evaluate_verification
from ocularshards.inference.descriptors import DescriptorFile
from ocularshards.inference.provenance import Provenance, check_agreement
from ocularshards.options import EvaluateOptions
from ocularshards.report.figures import Plot, plots
from ocularshards.report.formats import METRIC_NAMES, Document, Table, latex, markdown
from ocularshards.report.layout import NAMED, STYLE
from ocularshards.report.opening import Origin, data_name, origins_table, read_origins, summary
from ocularshards.report.tables import degradation_table, group_table, identification_table, make_tables
from ocularshards.shards.shardset import ShardSet

RESULTS = "results.json"
_BY_METRIC = ("det", "roc", "scores", "sweeps", "fusion")
_FIGURES = [f"figures/{name}-{metric}.pdf" for name in _BY_METRIC for metric in METRICS]
_FIGURES += [f"figures/{name}.pdf" for name in ("cmc", "ranking", "training", "groups", "refusal")]
_DOCUMENTS = ["comparisons.json", "results.md", "results.tex", "report.html"]


def evaluate(
    runs: StrPath | Sequence[StrPath], data: StrPath, out: StrPath, options: EvaluateOptions | None = None
) -> Evaluation:
    """Measure error rates on a set, and write the report.

    Args:
        runs: One or more of: a run's folder, a model file, an ONNX file, or a Parquet file of descriptors.
        data: The folder or URL of the set to test on.
        out: The report's folder.
        options: Those of `ocularshards evaluate`.
    """
    options, out = options or EvaluateOptions(), local_path(out)
    shards = ShardSet(data, options.cache, options.cache_limit)
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    candidates = gather(named, shards, trust_code=options.trust_code)
    faces = None if options.faces is None else _teachers_faces(DescriptorFile(options.faces), candidates)
    experiment = Experiment(candidates, shards, options, _available([*candidates, *filter(None, [faces])], shards), out)
    has_gallery = options.gallery is not None or faces is not None
    identifies = str(options.protocol).lower() == protocols.IDENTIFICATION or (has_gallery and not options.protocol)
    if has_gallery and not identifies:
        raise OcularshardsError(f"--gallery and --faces are for --protocol {protocols.IDENTIFICATION}.")
    if identifies and options.degrade:
        raise OcularshardsError(f"--degrade is for the protocols of pairs, and not for {protocols.IDENTIFICATION}.")
    with replacing_report(out) as staging:
        if identifies:
            findings = evaluate_identification(experiment, faces)
        else:
            findings = evaluate_verification(experiment, staging)
        evaluation = write_results(staging, experiment, findings)
    calibrate(experiment, findings)
    return evaluation


def _available(candidates: Sequence[Candidate], shards: ShardSet) -> np.ndarray:
    """Return the crops that every candidate can describe, so that all are compared on the same pairs."""
    available = np.ones(len(shards), bool)
    for candidate in candidates:
        if candidate.file:
            available &= np.isin(np.arange(len(shards)), candidate.file.rows_in(shards))
    return available


def _teachers_faces(file: DescriptorFile, candidates: Sequence[Candidate]) -> Candidate:
    for each in candidates:
        teacher = Provenance(f"the teacher of {each.name}", model=each.card.teacher if each.card else None)
        check_agreement(teacher, file.provenance, "Run `ocularshards embed` on the faces with the teacher.")
    return Candidate("faces", file.path, file=file)


@dataclass(frozen=True, slots=True)
class Evaluation:
    # The rows of results.json.
    results: list[dict[str, Any]]
    document: Document

    @property
    def notes(self) -> list[str]:
        """What a reader of the results must know. Those that affect trust are first."""
        return [*self.document.warnings, *self.document.remarks]

    @property
    def tables(self) -> list[Table]:
        return list(self.document.tables)


def write_results(out: Path, experiment: Experiment, findings: Findings) -> Evaluation:
    """Write the findings for programs and for people."""
    candidates, shards, options = experiment.candidates, experiment.shards, experiment.options
    protocol, notes, own_notes = findings.protocol, findings.notes, findings.own_notes
    if findings.identifications:
        rows = [each.as_row() for each in findings.identifications]
        tables = [identification_table(findings.identifications)]
    else:
        rows = [*(each.as_row() for each in findings.results), *map(asdict, findings.groups)]
        rows += [each.as_row() for each in findings.degraded]
        comparisons = {"differences": findings.differences, "weights": WEIGHTS, "sweeps": findings.sweeps}
        publish(out / "comparisons.json", encode(comparisons))
        synthetic = shards.manifest.synthetic or any(each.card and each.card.is_synthetic for each in candidates)
        tables = make_tables(findings.results, findings.differences, None if synthetic else protocol)
        if findings.degraded:
            tables.insert(1, degradation_table(findings.degraded, places(findings)))
        if options.by is not None:
            tables.insert(1, group_table(options.by, findings.groups, places(findings)))
    if (
        options.resamples
        and (subjects := min(row["subjects"] for row in rows if row["kind"] == "model")) < FEWEST_SUBJECTS
    ):
        few = f"With only {subjects} subject(s), the intervals are too narrow, and show no model to be better."
        notes = [*notes, Note(few, Severity.DOUBTFUL)]
    common = {"protocol": protocol, "dataset": shards.manifest.dataset, "drawn": shards.manifest.synthetic}
    for row in rows:
        texts = [note.about(row["model"]) for note in in_order([*notes, *own_notes.get(row["model"], [])])]
        row |= common | {"scores": row.get("scores"), "notes": texts}
    publish(out / RESULTS, encode(rows))
    origins, said = read_origins(candidates), merged(notes, own_notes)
    document = Document(
        title=f"{protocol} on {data_name(shards)}",
        summary=summary(findings, protocol, shards),
        warnings=[note.text for note in said if note.severity != Severity.REMARK],
        remarks=[note.text for note in said if note.severity == Severity.REMARK],
        tables=[tables[0], origins_table(origins, places(findings)), *tables[1:]],
    )
    write_report(out, document, findings, origins, shards, options.pictures)
    return Evaluation(rows, document)


def write_report(
    out: Path, document: Document, findings: Findings, origins: Mapping[str, Origin], shards: ShardSet, pictures: bool
) -> None:
    text = markdown(
        document.title, document.remarks, document.tables, summary=document.summary, warnings=document.warnings
    )
    publish(out / "results.md", text.encode())
    publish(out / "results.tex", latex(document).encode())
    # The user's matplotlibrc could undo the layout, or send names through TeX.
    style = matplotlib.style.context(["default", STYLE])
    # A name in a script that the font lacks gets boxes in the figures, and is right in the tables.
    with style, warnings.catch_warnings(action="ignore", category=UserWarning):
        figures = [_saved(plot, out) for plot in plots(findings, origins, data_name(shards))]
    best = [model for model, place in places(findings).items() if place < NAMED and model in findings.mistakes]
    mistakes = {model: _pictures(findings.mistakes[model], shards) for model in best} if pictures else {}
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("page.html").render(document=document, figures=figures, mistakes=mistakes)
    publish(out / "report.html", page.encode())


def _saved(plot: Plot, out: Path) -> dict[str, Any]:
    """Write its PDF, and return what the page needs."""
    pdf, svg = io.BytesIO(), io.BytesIO()
    plot.figure.savefig(pdf, format="pdf")
    publish(out / "figures" / f"{plot.name}.pdf", pdf.getvalue())
    plot.figure.savefig(svg, format="svg")
    about = {"name": plot.name, "caption": plot.caption, "leads": plot.leads, "inches": plot.figure.get_figwidth()}
    return about | {"source": _embedded("svg+xml", svg.getvalue())}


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


@contextmanager
def replacing_report(folder: Path) -> Iterator[Path]:
    """Hold the folder, and yield a place for a new report. Only once that is whole does it replace the earlier one."""
    guard_output(folder, [], ours=False)
    staging = folder / ".unfinished-report"
    with locked(folder / ".lock", f"Another evaluation is writing to {folder}."):
        earlier = _earlier_files(folder)
        shutil.rmtree(staging, ignore_errors=True)  # What a killed one left.
        try:
            yield staging
            new = sorted(path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
            for name in new:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            # From here on nothing takes space. A kill can leave part of one report, and never a mix of two.
            for path in earlier:
                path.unlink(missing_ok=True)
            for name in sorted(new, key=lambda name: name != Path(RESULTS)):
                (staging / name).replace(folder / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _earlier_files(folder: Path) -> set[Path]:
    """Return the files of an earlier report. Its first file is results.json, which names its scores."""
    files = None
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        files = {folder / row["scores"] for row in json.loads((folder / RESULTS).read_bytes()) if row["scores"]}
    guard_output(folder, [RESULTS, *_DOCUMENTS, *_FIGURES], ours=files is not None)
    if files is None:
        return set()
    files &= {*folder.glob("scores/*/*.parquet")}
    return (
        files | {path.with_name("pairs.parquet") for path in files} | {folder / name for name in _FIGURES + _DOCUMENTS}
    )
