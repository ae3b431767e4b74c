import json
import shutil
import sys
from dataclasses import replace
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from evaluations import QUICK, compiled, descriptors_for, one
from sklearn.metrics import roc_auc_score
from support import COMMAND, cli, contents, embed, evaluate, run, started, wait_for

from bench.layouts import ufpr
from ocularshards import BuildOptions, EvaluateOptions, OcularshardsError, ShardSet, TrainOptions, build, train
from ocularshards.evaluation import protocols
from ocularshards.evaluation.results import Result
from ocularshards.report import run as output_module, tables as paper
from ocularshards.report.tables import make_tables
from ocularshards.synthetic.vggface2 import names_for, write_split

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")


@pytest.fixture(scope="module")
def built_in(train_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "squeezenet"
    train(train_set, folder, TrainOptions(net="squeezenet", recipe="paper", max_steps=1, batch_size=4))
    return folder


def test_all_pairs_averages_each_eye_against_the_same_eye(model, test_set, tmp_path):
    output = cli("evaluate", model, "--data", test_set, "--out", tmp_path / "report")
    embed(model, test_set, tmp_path / "d.parquet")
    faces = {}
    for row in pq.read_table(tmp_path / "d.parquet").to_pylist():
        faces.setdefault(row["source"], {})[row["side"]] = np.array(row["descriptor"])
    pairs, results = list(combinations(faces, 2)), json.loads((tmp_path / "report/results.json").read_text())
    genuine = [a[:7] == b[:7] for a, b in pairs]
    formulas = {
        "cosine": lambda a, b: a @ b / np.linalg.norm(a) / np.linalg.norm(b),
        "chi2": lambda a, b: -((a - b) ** 2 / np.maximum(a + b, 1e-30)).sum(),
    }
    for metric, formula in formulas.items():
        scores = [sum(formula(faces[a][side], faces[b][side]) for side in ("left", "right")) for a, b in pairs]
        row = one(results, metric=metric)
        assert (row["genuine"], row["impostor"]) == (sum(genuine), len(pairs) - sum(genuine))
        assert row["auc"] == pytest.approx(100 * roc_auc_score(genuine, scores), abs=0.01)
        assert row["eer_interval"][0] < row["eer"] < row["eer_interval"][1]
        assert f"{row['eer']:.2f}" in output
        saved, listed = (
            pq.read_table(tmp_path / "report" / name) for name in (row["scores"], "scores/all/pairs.parquet")
        )
        sign = 1 if metric == "cosine" else -1
        assert 100 * roc_auc_score(listed["genuine"], sign * np.asarray(saved[metric])) == pytest.approx(row["auc"])
    assert "These faces are synthetic" in output
    assert "training set" not in output and "other way" not in output


@pytest.mark.slow
def test_descriptors_are_not_computed_twice_and_a_report_leaves_nothing_stale(
    built_in, test_set, tmp_path, monkeypatch
):
    model = built_in
    other = descriptors_for(test_set, tmp_path / "other.parquet")
    first = evaluate([model, other], test_set, tmp_path / "report", QUICK)
    (tmp_path / "report/figures/mine.pdf").write_text("mine")
    monkeypatch.setattr("ocularshards.inference.describer.Describer.describe_rows", None)
    assert evaluate(model, test_set, tmp_path / "report", QUICK).results[0] == first.results[0]
    assert not [*tmp_path.glob("report/figures/sweeps*"), *tmp_path.glob("report/scores/*/2-*")]
    assert (tmp_path / "report/figures/mine.pdf").exists()


@pytest.mark.slow
def test_a_failed_evaluation_leaves_the_earlier_report_and_a_damaged_cache_is_made_again(built_in, test_set, tmp_path):
    model = built_in
    first, before = evaluate(model, test_set, out := tmp_path / "report", QUICK), contents(tmp_path / "report")
    with pytest.raises(OcularshardsError, match="not finite"):
        evaluate([model, descriptors_for(test_set, tmp_path / "nan.parquet", np.nan)], test_set, out, QUICK)
    assert contents(out) == before
    next(out.glob("descriptors/*")).write_bytes(b"junk")
    assert evaluate(model, test_set, out, QUICK).results == first.results


def test_evaluations_take_turns_at_a_folder_and_clear_what_a_killed_one_left(test_set, tmp_path):
    descriptors, out = descriptors_for(test_set, tmp_path / "d.parquet"), tmp_path / "report"
    script = (
        "import pathlib, sys, time\nfrom ocularshards.base.files import publishing\n"
        "from ocularshards.report.run import replacing_report\n"
        "with replacing_report(pathlib.Path(sys.argv[1])) as staging:\n"
        "    with publishing(staging / 'scores/all/stale.parquet') as partial: partial.touch()\n"
        "    time.sleep(600)"
    )
    with started(sys.executable, "-c", script, out) as other:
        wait_for(lambda: list(out.rglob("stale.parquet")), other)
        with pytest.raises(OcularshardsError, match="Another evaluation"):
            evaluate(descriptors, test_set, out, QUICK)
        other.kill()
        other.wait()
    evaluate(descriptors, test_set, out, QUICK)
    assert not [*out.rglob("stale.parquet"), *out.glob(".*")]


def test_a_sample_of_pairs_is_seeded_distinct_and_says_so(train_set):
    shards = ShardSet(train_set)
    first, again, other = (protocols.choose(shards, EvaluateOptions(max_pairs=1000, seed=seed)) for seed in (1, 1, 2))
    (trials,) = first.trials
    assert len({*map(frozenset, zip(trials.first[0], trials.second[0], strict=True))}) == 1000
    assert np.array_equal(trials.genuine, shards.labels[trials.first[0]] == shards.labels[trials.second[0]])
    assert np.array_equal(trials.second, again.trials[0].second) and not np.array_equal(
        trials.second, other.trials[0].second
    )
    assert "A sample (seed 1): 500 of" in first.notes[0]


@pytest.mark.slow
def test_seeds_fusions_differences_and_names_that_hold_markup(train_set, test_set, model, tmp_path):
    name = "<img src=x onerror=alert(1)> $a_b & \\input{x} [red]|%"
    train(train_set, tmp_path / name, TrainOptions(net="tiny:net", recipe="paper", epochs=4, batch_size=32, seed=1))
    better = descriptors_for(test_set, tmp_path / "better.parquet", noise=0.2)
    out = tmp_path / "report"
    assert name in cli("evaluate", model, tmp_path / name, better, "--data", test_set, "--out", out)
    results = [row for row in json.loads((out / "results.json").read_text()) if row["metric"] == "chi2"]
    eers = [one(results, model=each)["eer"] for each in (model.name, name, "better")]
    seeds = one(results, kind="seeds")
    assert (seeds["eer"], seeds["eer_std"]) == pytest.approx((np.mean(eers[:2]), np.std(eers[:2], ddof=1)))
    assert sum(row["kind"] == "fusion" for row in results) == 8

    comparisons = json.loads((out / "comparisons.json").read_text())
    difference = one(comparisons["differences"], first=model.name, second="better", metric="chi2")
    assert 0 < difference["interval"][0] < difference["eer_difference"] == pytest.approx(eers[0] - eers[2])
    sweep = one(comparisons["sweeps"], first=model.name, second="better", metric="chi2", scaling="raw")["eers"]
    assert sweep[::5] == pytest.approx([eers[2], one(results, model=f"{model.name} + better")["eer"], eers[0]])

    page = (out / "report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page and 'src="http' not in page
    assert page.count("data:image/jpeg") == 3 * 12 * 4
    assert r"\<img" in (out / "results.md").read_text()
    assert r"\$a\_b \& \textbackslash{}input\{x\}" in (out / "results.tex").read_text()
    assert [path.read_bytes()[:4] for path in out.glob("figures/*")] == [b"%PDF"] * 12
    if shutil.which("pdflatex"):
        assert "Overfull" not in compiled(out)


@pytest.mark.slow
def test_seen_identities_and_mirrored_crops_are_noticed(model, train_set, photos, tmp_path):
    assert "24 of the 24 test identities" in cli(
        "evaluate", model, "--data", train_set, "--out", tmp_path / "a", "--no-pictures"
    )
    assert "image/jpeg" not in (tmp_path / "a/report.html").read_text()
    build(photos, tmp_path / "renamed", BuildOptions(name="others", workers=1))
    (note,) = (
        note for note in evaluate(model, tmp_path / "renamed", tmp_path / "b", QUICK).notes if "training" in note
    )
    faces = ShardSet(train_set).manifest.counts.faces
    assert f"{faces} of the {faces} test photos" in note and "identities" not in note
    build(photos, tmp_path / "small", BuildOptions(split="test", size=64, workers=1))
    assert "--size 113" in cli("evaluate", model, "--data", tmp_path / "small", "--out", tmp_path / "c", fails=True)

    ufpr.write_eyes(tmp_path / "ufpr", 4, 113)
    scores = []
    for letter in "LR":
        build(tmp_path / "ufpr", tmp_path / letter, BuildOptions(left_letter=letter, workers=1))
        found = evaluate(model, tmp_path / letter, tmp_path / "d", QUICK)
        assert any("so they are mirrored" in note for note in found.notes) == (letter == "R")
        scores.append(np.sort(pq.read_table(tmp_path / "d" / found.results[0]["scores"])["cosine"]))
    # Mirrored back, the crops differ only by how JPEG has rounded them.
    assert np.abs(scores[0] - scores[1]).mean() < 0.05 * scores[0].std()


def test_the_pose_protocol_and_its_shortfall(tmp_path):
    listed = names_for([5, 3, 4], 30)
    write_split(tmp_path / "root", "test", listed, posed=True)
    (tmp_path / "root/test" / f"{listed[1]}.jpg").write_bytes(b"")
    build(tmp_path / "root", tmp_path / "set", BuildOptions(split="pose", workers=1))
    found = evaluate(
        descriptors_for(tmp_path / "set", tmp_path / "d.parquet"), tmp_path / "set", tmp_path / "out", QUICK
    )
    counts = {
        row["subset"]: [row[key] for key in ("genuine", "impostor", "expected_genuine", "expected_impostor")]
        for row in found.results
    }
    assert counts == {
        "frontal": [126, 4, 135, 6],
        "three-quarter": [135, 6, 135, 6],
        "cross": [290, 6, 300, 6],
        "all": [551, 16, 570, 18],
    }
    assert any("126 of 135 genuine and 4 of 6" in note for note in found.results[0]["notes"])
    cross = pq.read_table(tmp_path / "out/scores/cross/pairs.parquet").to_pylist()
    assert {"first": listed[0], "second": listed[30 + 11], "genuine": False} in cross


@pytest.mark.slow
def test_ufpr_at_full_size_in_its_three_countings(tmp_path):
    ufpr.write_eyes(root := tmp_path / "ufpr", 1, 40)
    for path in list((root / "periocularCropped").iterdir()):
        for subject in range(2, 1123):
            path.with_name(f"C{subject:04d}{path.name[5:]}").hardlink_to(path)
    ufpr.write_lists(root, 1122)
    build(root, tmp_path / "set", BuildOptions(size=33))
    shutil.rmtree(root)
    found = evaluate(
        descriptors_for(tmp_path / "set", tmp_path / "d.parquet"),
        tmp_path / "set",
        tmp_path / "out",
        EvaluateOptions(resamples=8),
    )
    rows = [row for row in found.results if row["metric"] == "chi2"]
    countings = {
        "pair files": (78_540, 4_190_670),
        "no own-eye impostors": (78_540, 4_185_060),
        "both eyes averaged": (39_270, 1_046_265),
    }
    assert [(row["subset"], row["genuine"], row["impostor"]) for row in rows] == [
        (f"{name}, {fold}", *counts)
        for name, counts in countings.items()
        for fold in ("fold 1", "fold 2", "fold 3", "mean")
    ]
    folds = [row["eer"] for row in rows[:3]]
    assert (rows[3]["eer"], rows[3]["eer_std"]) == pytest.approx((np.mean(folds), np.std(folds, ddof=1)))
    assert rows[11]["eer"] < rows[3]["eer"]
    # The protocol is complete, but the faces are synthetic.
    assert not any("paper's" in table.title for table in found.tables)


def test_runs_on_ufpr_keep_to_their_folds_and_get_a_joint_mean(tmp_path):
    ufpr.write_eyes(root := tmp_path / "ufpr", 6, 113)
    ufpr.write_lists(root, 6)
    build(root, data := tmp_path / "set", BuildOptions(workers=1))
    training = ("train", "--data", data, "--net", "tiny:net", "--epochs", 1, "--batch-size", 16, "--out")
    assert "Choose one, as with --fold 1" in cli(*training, tmp_path / "none", fails=True)
    for fold in (1, 2, 3):
        assert "80 crops of 4 identities" in cli(*training, tmp_path / f"f{fold}", "--fold", fold)
    found = evaluate([tmp_path / f"f{fold}" for fold in (1, 2, 3)], data, tmp_path / "out", QUICK)
    rows = [
        (row["model"], row["fold"])
        for row in found.results
        if row["metric"] == "cosine" and "pair files" in row["subset"]
    ]
    assert rows == [("f1", 1), ("f2", 2), ("f3", 3), ("f1, f2, f3", "mean")]
    assert not any("training set" in note for note in found.notes)
    mean = one(found.results, subset="pair files, mean", metric="cosine")
    assert f"The EER of f1, f2, f3 on “pair files, mean” is {mean['eer']:.2f}%" in found.document.summary[0]


@pytest.mark.parametrize(("protocol", "lost", "shown"), [("pose", 0, True), ("pose", 1, False), (None, 0, False)])
def test_the_papers_numbers_need_real_faces_and_every_pair(protocol, lost, shown):
    counts = {"frontal": (16_560 - lost, 135_056), "three-quarter": (16_560, 135_056), "cross": (36_800, 135_056)}
    results = [
        Result("m", "model", name, None, "cosine", {"eer": 9, "auc": 95}, each, each, 368)
        for name, each in counts.items()
    ]
    assert any(table.caption == paper.CAPTION for table in make_tables(results, [], protocol)) == shown


def test_a_users_own_pairs_and_descriptors(test_set, tmp_path):
    sources = ShardSet(test_set).column("source")[::2]
    pairs = [(sources[0], sources[1], 1), (sources[0], sources[-1], 0), (sources[1], sources[-2], 0)]
    (listed := tmp_path / "mine.csv").write_text(
        "a,b,same\n" + "".join(f"{a}.jpg,{b}.jpg,{same}\n" for a, b, same in pairs)
    )
    options, partial = (
        EvaluateOptions(protocol=listed),
        descriptors_for(test_set, tmp_path / "d.parquet", keep=slice(-1)),
    )
    row = evaluate(partial, test_set, tmp_path / "out", options).results[0]
    assert (row["genuine"], row["impostor"], row["expected_impostor"], row["protocol"]) == (1, 1, 2, "mine.csv")

    with pytest.raises(OcularshardsError, match="needs both eyes"):
        evaluate(
            descriptors_for(test_set, tmp_path / "left.parquet", keep=slice(0, None, 2)), test_set, tmp_path / "out"
        )
    listed.write_text(f"{sources[0]} nobody/1 0")
    for arguments, message in (
        ((partial, "--protocol", listed), "such as 'nobody/1'"),
        ((partial, "--protocol", "pose"), "--split pose"),
        ((partial, "--protocol", "best"), "must be all-pairs"),
        ((test_set / "index.parquet",), "not a Parquet table of source, side and descriptor"),
        ((tmp_path,), "is not a run"),
        ((listed,), "not a safetensors file"),
    ):
        assert message in cli("evaluate", *arguments, "--data", test_set, "--out", tmp_path / "out", fails=True)


@pytest.mark.slow
def test_copies_of_a_photo_change_no_result_unless_a_list_names_them(model, photos, test_set, tmp_path):
    shutil.copytree(photos / "test", root := tmp_path / "photos")
    header, *rows = (photos / "bb_landmark/loose_landmark_test.csv").read_text().splitlines()
    for path in list(root.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    (root / "landmarks.csv").write_text("\n".join([header, *rows, *(row.replace('",', ' (1)",') for row in rows)]))
    build(root, tmp_path / "set", BuildOptions(workers=1))
    clean, doubled = (evaluate(model, data, tmp_path / "out", QUICK) for data in (test_set, tmp_path / "set"))
    for key in ("genuine", "impostor", "eer"):
        assert doubled.results[0][key] == pytest.approx(clean.results[0][key], abs=1e-6)
    assert any("left out as copies" in note for note in doubled.notes)
    first, *_, last = ShardSet(test_set).column("source")
    (tmp_path / "pairs.csv").write_text(f"{first},{first} (1),1\n{first},{last},0")
    found = evaluate(model, tmp_path / "set", tmp_path / "out", EvaluateOptions(protocol=tmp_path / "pairs.csv"))
    assert found.results[0]["genuine"] == 1 and any("the same photo" in note for note in found.notes)


def test_descriptors_of_photos_with_odd_names_score_every_pair(model, photos, test_set, tmp_path):
    (root := tmp_path / "photos").mkdir()
    faces = pq.read_table(test_set / "faces.parquet")
    renamed = [name.replace("_01", ("\\x", ".jpg")[at % 2]) for at, name in enumerate(faces["source"].to_pylist())]
    for old, new in zip(faces["source"].to_pylist(), renamed, strict=True):
        (root / new).parent.mkdir(exist_ok=True)
        shutil.copy(photos / f"test/{old}.jpg", root / f"{new}.jpg")
    pq.write_table(faces.set_column(0, "source", pa.array(renamed)), tmp_path / "faces.parquet")
    build(root, data := tmp_path / "set", BuildOptions(landmarks=tmp_path / "faces.parquet", workers=1))
    embed(model, data, tmp_path / "d.parquet")
    row = evaluate(tmp_path / "d.parquet", data, tmp_path / "out", QUICK).results[0]
    assert row["genuine"] == row["expected_genuine"] and len(ShardSet(data)) == len(ShardSet(test_set))


@pytest.mark.slow
def test_good_thresholds_outlast_small_flattering_and_failed_evaluations(model, train_set, test_set, tmp_path):
    shutil.copy(model / "model.safetensors", mine := tmp_path / "mine.safetensors")
    kept, out = mine.with_suffix(".thresholds.json"), tmp_path / "out"
    evaluate(mine, test_set, out, EvaluateOptions(max_pairs=100, resamples=0))
    assert not kept.exists()
    evaluate(mine, test_set, out, QUICK)
    good = kept.read_bytes()
    evaluate(mine, train_set, out, QUICK)
    evaluate(mine, test_set, out, fewer := EvaluateOptions(max_pairs=1400, resamples=0))
    with pytest.raises(OcularshardsError, match="not finite"):
        failing = descriptors_for(test_set, tmp_path / "nan.parquet", np.nan)
        evaluate([mine, failing], test_set, out, replace(fewer, calibrate=True))
    assert kept.read_bytes() == good
    # As version 0.1.0 wrote it.
    released = {key: value for key, value in json.loads(good).items() if key not in ("impostors", "unseen")}
    kept.write_text(released := json.dumps(released | {"format_version": 1}))
    evaluate(mine, test_set, out, fewer)
    assert kept.read_text() == released
    evaluate(mine, test_set, out, replace(fewer, calibrate=True))
    assert 1000 <= json.loads(kept.read_bytes())["impostors"] < 1400


@pytest.mark.slow
def test_a_factory_that_was_edited_gives_new_descriptors(train_set, test_set, tmp_path):
    (code := tmp_path / "mine.py").write_text("from tiny import net")
    run(*COMMAND, "train", "--data", train_set, "--out", "run", "--net", "mine:net", "--max-steps", 1, cwd=tmp_path)

    def eer():
        run(*COMMAND, "evaluate", "run", "--data", test_set, "--out", "out", "--trust-code", cwd=tmp_path)
        return json.loads((tmp_path / "out/results.json").read_text())[0]["eer"]

    before = eer()
    code.write_text("import tiny, torch\ndef net(): return tiny.net().append(torch.nn.Hardshrink(0.02))")
    assert eer() != before


def test_a_report_is_replaced_whole_and_under_its_lock(test_set, tmp_path, monkeypatch):
    first, second = (descriptors_for(test_set, tmp_path / f"{seed}.parquet", seed=seed) for seed in (1, 2))
    evaluate(first, test_set, out := tmp_path / "report", QUICK)
    before, write_report = contents(out), output_module.write_report

    def then_fill_the_disk(*arguments):
        write_report(*arguments)
        assert "Another evaluation" in cli("evaluate", first, "--data", test_set, "--out", out, fails=True)
        raise OSError("No space left on device")

    monkeypatch.setattr(output_module, "write_report", then_fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        evaluate(second, test_set, out, QUICK)
    assert contents(out) == before
