"""The paper's experiments, from start to end."""

import json
import runpy
import sys

import pytest
from support import ROOT, face_model, run

from bench.layouts import ms1m, ufpr
from ocularshards.synthetic.vggface2 import names_for, write_split


@pytest.mark.slow
def test_reproducing_the_paper_on_synthetic_data(tmp_path, squeezenet_weights):
    write_split(tmp_path / "vgg", "train", names_for(range(2), 4), eye_distance=120)
    write_split(tmp_path / "vgg", "test", names_for([9, 8], 30), posed=True)
    ms1m.write_records(tmp_path / "ms1m", ms1m.aligned_photos(2, 3))
    ufpr.write_eyes(tmp_path / "ufpr", 6, 113)
    ufpr.write_lists(tmp_path / "ufpr", 6)
    script = (sys.executable, ROOT / "train/reproduce.py", "vgg", "ms1m", "ufpr")
    plan = run(*script, "--dry-run", cwd=tmp_path).splitlines()
    assert [line.split()[1] for line in plan] == ["build"] * 5 + ["train"] * 15 + ["evaluate"] * 2
    assert sum("--recipe paper --batch-size 128" in line for line in plan) == 9
    face = face_model(tmp_path / "face.onnx", ["N", 3, 112, 112])
    plan = run(*script[:3], face, "ufpr", "--dry-run", cwd=tmp_path).splitlines()
    assert [line.split()[1] for line in plan] == ["build"] * 3 + ["train"] * 7 + ["evaluate"] * 2
    assert f"--net face-model --init {face} --recipe paper" in plan[9]
    assert not (tmp_path / "paper").exists()

    small = (*script, "--net", "squeezenet", "--train-options", "--epochs 1 --batch-size 4 --min-faces 1")
    run(*small, cwd=tmp_path)
    for name in ("pose", "ufpr"):
        results = json.loads((tmp_path / f"paper/reports/{name}/results.json").read_text())
        assert {row["model"] for row in results if row["kind"] == "model"} == {
            f"squeezenet-{init}" for init in ("scratch", "imagenet", "face")
        }
    assert "head is kept" in (tmp_path / "paper/runs/squeezenet-face.log").read_text()
    assert run(*small, "--dry-run", cwd=tmp_path) == ""
    (tmp_path / "paper/runs/squeezenet-vggface2-faces.done").unlink()
    assert len(run(*small, "--dry-run", cwd=tmp_path).splitlines()) == 4


def test_reproducing_starts_a_training_again_after_each_route_that_hung(tmp_path, monkeypatch):
    reproduce = runpy.run_path(str(ROOT / "train/reproduce.py"))
    (tmp_path / "ocularshards.py").write_text(
        "import pathlib, sys\n"
        "run = pathlib.Path(sys.argv[2]); run.mkdir(exist_ok=True); print('started')\n"
        "if sys.argv[3] == 'hangs' and len(notes := list(run.iterdir())) < 2:\n"
        "    (run / f'failed-route-{len(notes)}.0.log').write_text('hung'); sys.exit(1)\n"
        "sys.exit(sys.argv[3] == 'fails')"
    )
    monkeypatch.chdir(tmp_path)
    jobs = [reproduce["Job"](tmp_path / name, ("train", tmp_path / name, name)) for name in ("hangs", "fails")]
    assert reproduce["run"](list(jobs), [""]) == jobs[1:]
    assert [(tmp_path / f"{name}.log").read_text().count("started") for name in ("hangs", "fails")] == [3, 1]
