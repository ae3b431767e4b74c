"""A trained model in use."""

import json
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import COMMAND, HEADER, cli, contents, described, embed, evaluate, run, started, wait_for

import ocularshards
from bench import inputs
from ocularshards import (
    BuildOptions,
    LandmarkOptions,
    Matcher,
    OcularshardsError,
    ShardSet,
    TrainOptions,
    UnusablePhoto,
    build,
    train,
)
from ocularshards.sources import unlabelled


def test_photos_are_cropped_as_the_models_set_was(photos, tmp_path):
    build(photos, tmp_path / "set", BuildOptions(split="test", size=64, eye_spacing=50, workers=1))
    train(tmp_path / "set", tmp_path / "run", TrainOptions(net="tiny:net", max_steps=1, batch_size=8))
    table = photos / "bb_landmark/loose_landmark_test.csv"
    embed(tmp_path / "run", tmp_path / "set", tmp_path / "set.parquet")
    assert "Wrote 160 descriptors" in cli("embed", tmp_path / "run", photos / "test", tmp_path / "all.parquet")
    assert (
        embed(tmp_path / "run", photos / "test/n000103", tmp_path / "one.parquet", LandmarkOptions(landmarks=table))
        == 16
    )
    of_set, of_all, of_one = (described(tmp_path / f"{name}.parquet") for name in ("set", "all", "one"))
    np.testing.assert_allclose([of_all[key] for key in of_set], list(of_set.values()), atol=1e-5)
    np.testing.assert_allclose(
        [of_all[f"n000103/{name}", side] for name, side in of_one], list(of_one.values()), atol=1e-5
    )
    assert not list(tmp_path.glob(".*"))

    # The other table has photos of the same names, in other people's folders.
    wrong = ("--landmarks", photos / "bb_landmark/loose_landmark_train.csv")
    assert "has no row for" in cli(
        "embed", tmp_path / "run", photos / "test/n000103", tmp_path / "x.parquet", *wrong, fails=True
    )


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("embed {model} {set} {out}/faces.parquet", "faces.parquet"),
        ("export {model} {out}/detector.onnx", "detector.onnx"),
        ("preview {set} {out}/photo.jpg", "photo.jpg"),
        ("evaluate {model} --data {set} --out {out}", "results.tex"),
        ("evaluate {model} --data {set} --out {out}", "results.json"),
        ("train --data {set} --out {out} --net tiny:net --max-steps 1", "run.json"),
        ("train --data {set} --out {out} --net tiny:net --max-steps 1", "metrics.jsonl"),
    ],
)
def test_no_command_replaces_a_file_of_the_users(model, test_set, tmp_path, command, name):
    (tmp_path / name).write_bytes(mine := b'{"step": 100}')
    words = [word.format(model=model, set=test_set, out=tmp_path) for word in command.split()]
    assert str(tmp_path / name) in cli(*words, fails=True)
    assert contents(tmp_path) == {name: mine}


def test_a_command_replaces_its_own_output(model, test_set, tmp_path):
    for *command, name in (
        ("embed", model, test_set, "d.parquet"),
        *(("preview", test_set, n) for n in ("a.png", "a.jpg")),
    ):
        cli(*command, tmp_path / name)
        assert "Wrote" in cli(*command, tmp_path / name)


def test_a_row_without_a_folder_is_not_taken_for_a_photo_of_that_name_elsewhere(photos, tmp_path):
    (tmp_path / "bob").mkdir()
    for place in ("01.jpg", "bob/01.jpg"):
        shutil.copy(photos / "test/n000100/0001_01.jpg", tmp_path / place)
    (table := tmp_path / "landmarks.csv").write_text(f"{HEADER}\n01,1,2,3,4,5,6")

    def located(photo, **options):
        return unlabelled.read(tmp_path / photo, LandmarkOptions(detect="missing", **options)).landmark_file == table

    assert located("01.jpg") and not located("bob/01.jpg") and not located("bob/01.jpg", landmarks=table)
    (tmp_path / "01.jpg").unlink()
    assert located("bob/01.jpg", landmarks=table) and not located("bob/01.jpg")


@pytest.mark.slow
def test_compare_gives_the_evaluations_score_and_decides_at_its_threshold(model, photos, test_set, tmp_path):
    (mine := tmp_path / "run").mkdir()
    shutil.copy(model / "model.safetensors", mine)
    options = LandmarkOptions(landmarks=photos / "bb_landmark/loose_landmark_test.csv")
    pair = [photos / "test" / f"{name}.jpg" for name in ShardSet(test_set).column("source")[[0, 2]]]
    assert "No decision" in cli("compare", mine, *pair, "--landmarks", options.landmarks)

    row = evaluate(mine, test_set, tmp_path / "out").results[0]
    pairs = pq.read_table(tmp_path / "out/scores/all/pairs.parquet").to_pydict()
    scores, genuine = np.asarray(pq.read_table(tmp_path / "out" / row["scores"])["cosine"]), np.array(pairs["genuine"])
    matcher, decided = Matcher(mine, options, trust_code=True), 0
    for trial in [*np.flatnonzero(genuine), scores.argmin()]:
        with suppress(UnusablePhoto):
            found = matcher.compare(*(photos / "test" / f"{pairs[side][trial]}.jpg" for side in ("first", "second")))
            if found.threshold == matcher.thresholds.usual[1]:
                assert found.score == pytest.approx(scores[trial], abs=1e-5)
            assert found.same == (found.score >= found.threshold.score)
            decided += 1
    assert decided > 0.93 * genuine.sum() and found.same is False
    assert 0.008 < found.threshold.fmr == np.mean(scores[~genuine] >= found.threshold.score) <= 0.01
    assert 100 * found.threshold.fnmr == pytest.approx(row["fnmr_at_1e-2"])
    assert "drawn vggface2" in cli("compare", mine, *pair, "--landmarks", options.landmarks)
    assert "sufficed for: 0.01" in cli(
        "compare", mine, *pair, "--landmarks", options.landmarks, "--fmr", 1e-4, fails=True
    )


@pytest.mark.slow
def test_a_model_in_use_needs_no_dali_and_a_missing_extra_gives_its_command(model, test_set, tmp_path):
    start = (
        sys.executable,
        "-c",
        "import sys; sys.modules['nvidia.dali'] = None; from ocularshards.cli import main; main()",
    )
    assert "Wrote" in run(*start, "embed", model, test_set, "d.parquet", "--trust-code", cwd=tmp_path)
    output = run(*start, "train", "--data", test_set, "--out", "run", cwd=tmp_path, fails=True)
    assert 'pip install "ocularshards[train]"' in output and "Traceback" not in output


def with_card(source, target, **changes):
    with safetensors.safe_open(source, "pt") as file:
        metadata = {key: json.dumps(json.loads(text) | changes) for key, text in file.metadata().items()}
    safetensors.torch.save_file(safetensors.torch.load_file(source), target, metadata)
    return target


@pytest.mark.parametrize("changes", [{"net": "folder.helper:go"}, {"head": {"kind": "folder.helper:go"}}])
def test_no_file_runs_code_that_the_user_has_not_named(model, photos, test_set, tmp_path, monkeypatch, changes):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("folder").mkdir()
    Path("folder/helper.py").write_text("open('ran', 'w').close()")
    foreign = with_card(model / "model.safetensors", tmp_path / "foreign.safetensors", **changes)
    photo = next(photos.glob("test/*/*"))
    for command in (
        ("embed", foreign, test_set, "d.parquet"),
        ("evaluate", foreign, "--data", test_set, "--out", "report"),
        ("compare", foreign, photo, photo),
        ("export", foreign, "model.onnx"),
    ):
        output = cli(*command, fails=True, trusting=False)
        assert "folder.helper:go" in output and "--trust-code" in output
    with pytest.raises(OcularshardsError, match="trust_code=True"):
        ocularshards.load_model(foreign)
    training = ("train", "--data", test_set, "--net", "tiny:net", "--batch-size", 8, "--out", "run")
    cli(*training, "--max-steps", 1, "--init", foreign, fails="net" in changes)
    shutil.rmtree("run", ignore_errors=True)
    cli(*training, "--max-steps", 1)
    stored = torch.load("run/checkpoint.pt")
    header = json.loads(stored["header"])
    torch.save(stored | {"header": json.dumps(header | {"card": header["card"] | changes})}, "run/checkpoint.pt")
    assert "checkpoint.pt is damaged" in cli(*training, fails=True)
    assert not Path("ran").exists()


def test_a_broken_onnx_file_and_a_repeated_option_are_named(model, test_set, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x07")
    assert "ONNX Runtime cannot load" in cli(
        "embed", tmp_path / "model.onnx", test_set, tmp_path / "d.parquet", fails=True
    )
    assert "--device is given 2 times" in cli(
        "embed", model, test_set, tmp_path / "d.parquet", *("--device", "cpu") * 2
    )


def test_a_resized_photo_is_not_cut_by_the_table_beside_it(model, photos, tmp_path):
    shutil.copytree(photos / "test/n000100", folder := tmp_path / "n000100")
    shutil.copy(photos / "bb_landmark/loose_landmark_test.csv", tmp_path / "landmarks.csv")
    first, second, *_ = sorted(folder.iterdir(), key=lambda path: -path.stat().st_size)
    assert "Cosine" in cli("compare", model, first, second)
    image = Image.open(second)
    image.resize((image.width * 3 // 4, image.height * 3 // 4)).save(second)
    output = cli("compare", model, first, second, fails=True)
    assert f"Cannot use {second} with {tmp_path}/landmarks.csv: the eyes are not where" in output
    assert "Wrote 14 descriptors" in cli("embed", model, folder, tmp_path / "d.parquet")


@pytest.mark.slow
def test_embed_writes_no_crop_and_leaves_nothing_after_sigterm(model, photos, tmp_path):
    source = inputs.as_downloads(inputs.repeated(photos, tmp_path / "many", 9000), tmp_path / "downloads")
    (out := tmp_path / "out").mkdir()
    with started(*COMMAND, "embed", model, source, out / "d.parquet", "--trust-code") as process:
        wait_for(lambda: list(out.glob(".d.parquet*")), process)
        assert not [*out.rglob("*.tar"), *out.rglob("*.jpg")]
        process.terminate()
        process.communicate(timeout=30)
    assert process.returncode == 128 + signal.SIGTERM and not list(out.iterdir())
