"""What `evaluate` writes for people to read."""

import json
import re
import shutil
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from evaluations import QUICK, compiled, descriptors_for, one
from matplotlib.backends.backend_agg import FigureCanvasAgg
from rich.cells import cell_len
from support import cli, evaluate, run

from ocularshards import TrainOptions, __version__, train
from ocularshards.evaluation.results import MODEL_NAME, Difference, Note, Result, Severity, merged
from ocularshards.report import run as report
from ocularshards.report.formats import Document, Table, latex, markdown, print_report
from ocularshards.report.tables import make_tables

QUICK = replace(QUICK, calibrate=False)
ODD_NAMES = ["α=0.5 Δλ", "Zoë_Łódź ą", "模型 🙂" * 9, "W" * 70, "runs/" * 20, "a\tb\x07\x1b[2J\n\\end"]
needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


def overfull(folder):
    return re.findall("Overfull.*|.*too large.*", compiled(folder))


def evaluate_with_figures(*arguments):
    """The evaluation, and its figures by name, each with the box in inches around all that it draws."""
    figures, plots = {}, report.plots

    def keeping(*given):
        for plot in plots(*given):
            figures[plot.name] = plot.figure, plot.figure.get_tightbbox(FigureCanvasAgg(plot.figure).get_renderer())
            yield plot

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "plots", keeping)
        return evaluate(*arguments), figures


def texts(figure):
    return [text.get_text().strip() for text in figure.findobj(matplotlib.text.Text) if text.get_text()]


def assert_fit_a_paper(figures):
    for name, (figure, box) in figures.items():
        width, height = figure.get_size_inches()
        assert width in (3.4, 7) and height < 9, name
        assert box.x0 >= 0 and box.y0 >= 0 and box.x1 <= width and box.y1 <= height, name
        assert min(text.get_fontsize() for text in figure.findobj(matplotlib.text.Text)) >= 7
        assert "synthetic" in figure.texts[0].get_text() and all(axes.get_xlabel() for axes in figure.axes), name


def copy_of(model, folder, **options):
    """A run whose run.json has other options."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("tensorboard", "*.thresholds.json"))
    record = json.loads((folder / "run.json").read_text())
    record["starts"][-1]["options"] |= options
    (folder / "run.json").write_text(json.dumps(record))
    return folder


@pytest.fixture(scope="module")
def sweep(model, test_set, tmp_path_factory):
    """Ten files of descriptors in no order, and two runs."""
    folder = tmp_path_factory.mktemp("sweep")
    files = [
        descriptors_for(test_set, folder / f"noise-{at}.parquet", 0.8 + at / 4) for at in (7, 2, 9, 0, 4, 1, 8, 3, 6, 5)
    ]
    runs = [copy_of(model, folder / name) for name in ("_$a$ " + "W" * 60, "b")]
    return folder / "report", *evaluate_with_figures([*runs, *files], test_set, folder / "report", QUICK)


def test_a_sweep_opens_with_its_ranking(sweep):
    out, found, figures = sweep
    rows = sorted(
        (row for row in found.results if (row["kind"], row["metric"]) == ("model", "cosine")),
        key=lambda row: row["eer"],
    )
    ranking, best = found.tables[0], rows[0]
    assert [row[:2] for row in ranking.rows] == [[str(at + 1), row["model"]] for at, row in enumerate(rows)]
    differences = json.loads((out / "comparisons.json").read_text())["differences"]
    paired = one(differences, first="b", second=best["model"], metric="cosine")
    (behind,) = (row[ranking.header.index("behind the best")] for row in ranking.rows if row[1] == "b")
    assert behind == "{:+.2f} [{:+.2f}, {:+.2f}]".format(paired["eer_difference"], *paired["interval"])
    sentence = f"The best of 12 models is {best['model']}, with an EER of {best['eer']:.2f}%"
    page = (out / "report.html").read_text()
    order = [sentence, "faces are synthetic", "Ranking by", "What was evaluated", "training.pdf", "of fusions"]
    assert sorted(order, key=page.index) == order
    assert [table.title for table in found.tables if table.in_terminal] == [ranking.title, "What was evaluated"]
    assert figures["ranking"][0].axes[0].get_yticklabels()[0].get_text() == best["model"]
    training = figures["training"][0]
    assert [len(axes.lines) for axes in training.axes] == [2, 2, 2] and "Training accuracy" in texts(training)


def test_a_sweep_fuses_only_its_best_models_and_all_together(sweep):
    out, found, _ = sweep
    best = {row[1] for row in found.tables[0].rows[:4]}
    fusions = [
        row["model"].removesuffix(" (z-scored)").split(" + ") for row in found.results if row["kind"] == "fusion"
    ]
    assert sorted(map(len, fusions)) == [2] * 24 + [12] * 4
    assert {name for names in fusions if len(names) == 2 for name in names} == best
    assert {each["first"] for each in json.loads((out / "comparisons.json").read_text())["sweeps"]} < best
    assert any("only the pairs among the best 4" in note for note in found.notes)


def test_figures_fit_a_paper_and_tell_curves_apart_without_colour(sweep):
    _, found, figures = sweep
    assert_fit_a_paper(figures)
    best = one(found.results, model=found.tables[0].rows[0][1], metric="cosine")
    for name, fnmr_at in (("det-cosine", None), ("roc-cosine", lambda y: 100 - y)):
        (legend,), (axes,) = figures[name][0].legends, figures[name][0].axes
        labels = [text.get_text().strip() for text in legend.get_texts()]
        assert (labels[0], labels[-1]) == (f"{best['model']} (EER {best['eer']:.2f}%)", "the other 6")
        assert len({line.get_marker() for line in legend.get_lines()}) == 7
        if fnmr_at:
            curve, bars = axes.lines[:2]
            assert fnmr_at(curve.get_ydata()[curve.get_markevery()]) == pytest.approx([best["eer"]])
            assert fnmr_at(bars.get_ydata()[:2]) == pytest.approx(best["fnmr_at_1e-2_interval"])
    assert figures["ranking"][0].axes[0].lines[1].get_xdata()[:2] == pytest.approx(best["eer_interval"])


@needs_latex
def test_a_sweeps_tables_fit_a_latex_page(sweep):
    assert overfull(sweep[0]) == []


def test_identification_is_ranked_and_its_figures_replace_those_of_pairs(sweep, test_set, tmp_path):
    shutil.copytree(sweep[0], out := tmp_path / "report")
    files = [sweep[0].with_name(f"noise-{at}.parquet") for at in (9, 0)]
    found, figures = evaluate_with_figures(files, test_set, out, replace(QUICK, protocol="identification"))
    assert [row[1] for row in found.tables[0].rows] == ["noise-0", "noise-9"]
    assert f"noise-0 (rank 1: {found.results[1]['rank1']:.2f}%)" in texts(figures["cmc"][0])
    assert {path.name for path in out.glob("figures/*")} == {"cmc.pdf", "ranking.pdf"}
    assert all(b"/FontFile2" in (pdf := path.read_bytes()) and b"/Type3" not in pdf for path in out.glob("figures/*"))
    assert_fit_a_paper(figures)


def test_without_fusion_nothing_is_fused_and_descriptors_need_no_torch(test_set, tmp_path):
    files = [descriptors_for(test_set, tmp_path / f"{seed}.parquet", seed=seed) for seed in (1, 2)]
    script = (
        "import sys\nfrom ocularshards.cli import main\n"
        "main(sys.argv[1:], standalone_mode=False)\nassert 'torch' not in sys.modules"
    )
    arguments = ("evaluate", *files, "--data", test_set, "--out", out := tmp_path / "out", "--no-fusion")
    output = run(sys.executable, "-c", script, *arguments)
    assert {row["kind"] for row in json.loads((out / "results.json").read_text())} == {"model"}
    assert json.loads((out / "comparisons.json").read_text())["sweeps"] == []
    assert not [*out.glob("figures/fusion*"), *out.glob("figures/sweeps*")]
    assert "fusions" not in output + (out / "results.md").read_text() and "Ranking" in output


def test_each_model_is_described_as_far_as_its_files_say(model, train_set, test_set, tmp_path):
    options = TrainOptions(net="tiny:net", recipe="arcface", set=["head.margin=0.25"], max_steps=3, seed=7)
    train(train_set, tmp_path / "margin", options)
    remote = copy_of(model, tmp_path / "remote", data="https://ann:secret@example.org/set?token=secret")
    damaged = copy_of(model, tmp_path / "damaged")
    (damaged / "run.json").write_text('{"setup": 3')
    with (remote / "metrics.jsonl").open("ab") as file:
        file.write(b'[]\n\xff\n{"step": 9')
    runs = [tmp_path / "margin", remote, damaged, descriptors_for(test_set, tmp_path / "theirs.parquet")]
    found = evaluate(runs, test_set, out := tmp_path / "out", replace(QUICK, fusion=False))
    table = found.tables[1]
    rows = {row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows}
    assert rows["margin"] == {
        "model": "margin",
        "network": "tiny:net with arcface",
        "recipe": "arcface",
        "changes": "head.margin=0.25 seed=7",
        "steps": "3",
        "data": f"{train_set} (24 identities of synthetic vggface2)",
        "version": __version__,
    }
    assert rows["remote"]["data"].startswith("https://example.org/set (")
    assert rows["remote"]["changes"] == "epochs=4 batch_size=32"
    assert (rows["damaged"]["recipe"], rows["damaged"]["data"]) == ("-", "24 identities of synthetic vggface2")
    assert table.lead == "Given as descriptors, with no record of training: theirs."
    for name in ("report.html", "results.md", "results.tex"):
        assert "secret" not in (text := (out / name).read_text()) and "head.margin=0.25" in text


def test_runs_of_an_edited_recipe_show_the_edit_and_say_the_rest_once(train_set, test_set, tmp_path):
    for name, decay in (("a", 0.01), ("b", 0.02)):
        (recipe := tmp_path / "mine.toml").write_text(f"[optimizer]\nweight_decay = {decay}")
        train(train_set, tmp_path / name, TrainOptions(net="tiny:net", recipe=recipe, batch_size=8, max_steps=1))
    table = evaluate([tmp_path / "a", tmp_path / "b"], test_set, tmp_path / "out", replace(QUICK, fusion=False)).tables[
        1
    ]
    assert sorted(table.rows) == [["a", "optimizer.weight_decay=0.01"], ["b", "optimizer.weight_decay=0.02"]]
    assert f"network tiny:net with softmax; recipe {recipe}; changes batch_size=8; steps 1;" in table.lead


def test_a_note_names_its_models_once_and_the_gravest_is_first():
    signed, seen = Note(f"{MODEL_NAME} is signed."), Note(f"Seen by {MODEL_NAME}.", Severity.INVALID)
    own = {"a": [signed, seen], "b": [signed, Note(f"{MODEL_NAME} is old.", Severity.DOUBTFUL)], "c": [seen, signed]}
    assert [note.text for note in merged([Note("A sample.")], own)] == [
        "Seen by each of a and c.",
        "b is old.",
        "A sample.",
        "Each of the 3 models is signed.",
    ]


def test_notes_are_said_once_and_are_comments_in_latex(model, train_set, tmp_path):
    runs, out = [copy_of(model, tmp_path / name) for name in "ab"], tmp_path / "out"
    output = cli("evaluate", *runs, "--data", train_set, "--out", out, "--max-pairs", 500, "--no-fusion")
    for text in (output, *((out / name).read_text() for name in ("report.html", "results.md", "results.tex"))):
        assert text.count("24 of the 24 test identities") == text.count("faces are synthetic") == 1
        assert text.index("faces are synthetic") < text.index("24 of the 24") < text.index("A sample (seed")
    lines = (out / "results.tex").read_text().splitlines()
    assert [line[0] for line in lines if re.search("24 of the 24|faces are synthetic|A sample", line)] == ["%"] * 3
    assert all("synthetic" in line for line in lines if line.startswith(r"\caption"))
    for row in json.loads((out / "results.json").read_text()):
        assert f"in the training set of {row['model']}." in row["notes"][1]


def odd_document():
    names = [*ODD_NAMES, *(f"run-{at}" for at in range(150))]
    rates = {"eer": 19.5, "auc": 95, "fnmr_at_1e-2": 60, "fnmr_at_1e-3": 70, "fnmr_at_1e-4": 80, "accuracy": 90}
    results = [
        Result(name, "model", subset, None, metric, rates, (9, 9), (9, 9), 368, {"eer": np.array([10.5, 20.25])})
        for name in names
        for subset in ("all", "three-quarter", "cross", "frontal", "no own-eye impostors")[
            : 5 if name in ODD_NAMES else 1
        ]
        for metric in ("cosine", "chi2")
    ]
    paired = [Difference(names[3], names[4], "no own-eye impostors", "cosine", -10.5, [-20.5, -10.25])]
    words = Table(
        "Text", ["model", *"abcde"], [[name, *ODD_NAMES[1:]] for name in ODD_NAMES], lead="a--b", is_text=True
    )
    tables = [*make_tables(results, [], None), *make_tables(results[20:50], paired, None), words]
    return Document("pose on α", ODD_NAMES, ODD_NAMES, ODD_NAMES, [replace(each, in_terminal=True) for each in tables])


@needs_latex
def test_latex_compiles_and_fits_the_page_whatever_the_names_and_however_many(tmp_path):
    (tmp_path / "results.tex").write_text(text := latex(odd_document()))
    assert overfull(tmp_path) == []
    assert text.isascii() and r"$\alpha$=0.5" in text and text.count("run-149 ") >= 3 and "a-{}-b" in text


def test_tables_fit_80_columns_and_break_no_number(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_report(document := replace(odd_document(), summary=[], warnings=[], remarks=[]))
    output, sentences = capsys.readouterr().out, {each.caption for each in document.tables}
    assert max(cell_len(line) for line in output.splitlines() if line not in sentences) <= 80
    cells = [cell for each in document.tables for row in each.rows for cell in row]
    assert output.count("19.50 [10.74, 20.01]") == cells.count("19.50 [10.74, 20.01]") > 150
    assert "\x1b" not in output and "\x07" not in output


def test_markdown_keeps_the_users_text_as_text_wherever_it_stands():
    table = Table("<b>", ["<b>", "x"], [["<b>|", "1"]], lead="<b>")
    text = markdown("<b>", ["<b>"], [table], summary=["<b>"], warnings=["<b>"])
    assert text.count(r"\<b\>") == text.count("<") == 8
