"""The commands that the manual and the help show."""

import inspect
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import click
import pytest
import torch
from PIL import Image
from support import ROOT, cli, face_model, run
from torch import nn

import ocularshards
from bench.layouts import ms1m, ufpr
from ocularshards.cli import main
from ocularshards.synthetic.vggface2 import names_for, write_split

# In an order in which each finds what the earlier ones made.
_PAGES = "datasets crops reproducing training models streaming gpus evaluation deploying splits face-models"
PAGES = ["README.md", *(f"docs/{name}.md" for name in _PAGES.split())]
TUTORIALS = ["docs/tutorial-photos.md", "docs/tutorial-eyes.md"]


def python_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def commands_in(text):
    """The arguments of each. Those under torchrun are taken as for one process."""
    text = re.sub(r"torchrun .*(-m ocularshards train|train/ddp\.py)(?= --)", "ocularshards train", text)
    return [shlex.split(line, comments=True) for line in re.findall(r"^ *ocularshards (\w.*)$", text, re.MULTILINE)]


@pytest.mark.parametrize("name", main.commands)
def test_each_commands_help_has_an_example_that_parses(name):
    ((shown, *arguments),) = commands_in(cli(name, "--help").partition("Example:")[2])
    assert shown == name and isinstance(main.commands[name].make_context(name, arguments), click.Context)


def write_public_layouts(data, vggface2):
    (photos := data / "celeba/img_align_celeba/img_align_celeba").mkdir(parents=True)
    rows = [
        line.split(",") for line in (vggface2 / "bb_landmark/loose_landmark_train.csv").read_text().splitlines()[1:]
    ]
    points = " ".join(f"{point}_x {point}_y" for point in ("lefteye", "righteye", "nose", "leftmouth", "rightmouth"))
    landmarks, identities = [f"{len(rows)}", points], []
    for number, (name, *values) in enumerate(rows):
        shutil.copy(vggface2 / "train" / (name.strip('"') + ".jpg"), photos / f"{number:06d}.jpg")
        landmarks.append(f"{number:06d}.jpg " + " ".join(f"{round(float(value)):4d}" for value in values))
        identities.append(f"{number:06d}.jpg {number % 7}")
    (data / "celeba/list_landmarks_align_celeba.txt").write_text("\n".join(landmarks))
    (data / "celeba/identity_CelebA.txt").write_text("\n".join(identities))
    eye = Image.open(next(data.glob("ufpr/*/*.jpg")))
    (data / "ubipr").mkdir()
    for number in range(4):
        eye.resize((501, 401)).save(data / f"ubipr/C{number + 9}_S1_I3.jpg")
        subject, side = 1141 + number // 2, ("left", "right")[number % 2]
        (folder := data / f"visob/oppo_office_short/enrollment_{side}_eye/{subject}").mkdir(parents=True)
        eye.resize((240, 160)).save(folder / f"{subject}_1_{side[0]}_c.png")


@pytest.mark.slow
def test_the_manuals_commands_run(model, tmp_path, monkeypatch):
    """On synthetic faces, with one step of a tiny network, and with a stand-in for each download."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scrfd_500m.onnx").write_bytes(pytest.importorskip("retinaface.weights").WEIGHTS)
    write_split(vgg := tmp_path / "data/vggface2", "train", names_for(range(3), 5), eye_distance=120)
    write_split(vgg, "test", names_for([9, 8], 30), posed=True)
    ms1m.write_records(tmp_path / "data/ms1m", ms1m.aligned_photos(3, 5))
    ufpr.write_eyes(tmp_path / "data/ufpr", 1, 113)
    write_public_layouts(tmp_path / "data", vgg)
    shutil.copytree(vgg / "train", "my-photos")
    for name, photo in zip(("a.jpg", "b.jpg"), sorted(vgg.glob("train/*/*")), strict=False):
        shutil.copy(photo, name)
    shutil.copytree(next(vgg.glob("test/n*")), "more-photos")
    shutil.copytree(model, "other-run")
    face_model(tmp_path / "face-model.onnx", ["N", 3, 112, 112])
    Path("my_parts.py").write_text(*python_in((ROOT / "docs/models.md").read_text()))
    detector = ["--detector", "scrfd_500m.onnx"]
    smaller = {
        "build": [*detector, "--workers", 1],
        "train": ["--net", "tiny:net", "--batch-size", 4, "--max-steps", 1],
        "embed": detector,
        "compare": detector,
        "search": detector,
        "enrol": detector,
        "overlap": ["--trust-code"],
    }
    places = {"/data/": "data/", "/scratch/": "scratch/", "s3://bucket": tmp_path.as_uri(), "imagenet": "scratch"}

    covered = {ROOT / page for page in [*PAGES, *TUTORIALS, "docs/commands.md"]}
    assert {path for path in ROOT.glob("docs/*.md") if commands_in(path.read_text())} <= covered
    ran = set()
    for page in PAGES:
        text = re.sub("|".join(places), lambda match: places[match[0]], (ROOT / page).read_text())
        for line in re.findall(r"^ls .*$", text, re.MULTILINE):
            subprocess.run(line, shell=True, check=True)
        for name, *arguments in commands_in(text):
            if name == "tune":  # It needs a GPU, and has tests of its own.
                main.commands[name].make_context(name, arguments)
                continue
            if name == "train":
                shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)
            if name == "prefetch":
                del arguments[(at := arguments.index("--net")) : at + 2]
            if "--exclude" in arguments:
                Path("shared.csv").write_text("identity\n")
            if "theirs.parquet" in arguments:
                cli("embed", model, "pose-set", "theirs.parquet")
            less = smaller.get(name, [])
            cli(name, *arguments, *(less[2:] if "my_parts:small_net" in arguments else less))
            ran.add(name)
    exec(*python_in((ROOT / "docs/deploying.md").read_text()), {})
    counts = {name: ocularshards.info(f"{name}-set")["identities"] for name in ("celeba", "visob", "ubipr")}
    assert counts == {"celeba": 7, "visob": 2, "ubipr": 2}
    assert ocularshards.ShardSet("visob-set").columns[-3:] == ["device", "light", "part"]
    assert ran >= {*main.commands} - {"demo", "info", "verify", "tune"}


def follow(page):
    """A tutorial as it is written, but for a short training of a small network. Returns what was printed."""
    text, outputs = (ROOT / page).read_text(), []
    short = ["--net", "squeezenet", "--init", "scratch", "--batch-size", 8, "--max-steps", 2]
    for name, *arguments in commands_in(text):
        less = short[4:] if "face.onnx" in arguments else short
        outputs.append(cli(name, *arguments, *(less if name == "train" else []), trusting=False))
    return "\n".join([*outputs, *(run(sys.executable, "-c", code) for code in python_in(text))])


@pytest.mark.slow
def test_the_tutorial_from_photos_ends_in_a_model_that_decides(retinaface, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (pack := tmp_path / ".insightface/models/buffalo_sc").mkdir(parents=True)
    shutil.copy(retinaface, pack / "det_500m.onnx")
    write_tutorial_photos(tmp_path)
    output = follow(TUTORIALS[0])
    assert "Decision: " in output and "   bob (bob/" in output and "[Match(source='bob/" in output


def write_tutorial_photos(folder):
    write_split(folder / "drawn", "train", names_for(range(30), 10), eye_distance=130)
    for number, album in enumerate(sorted((folder / "drawn/train").iterdir())):
        (person := folder / "photos" / {0: "ann", 1: "bob"}.get(number, f"person{number}")).mkdir(parents=True)
        for shot, path in enumerate(sorted(album.iterdir()), 1):
            path.rename(person / f"{shot:02d}.jpg")
    masked = Image.open(folder / "photos/bob/01.jpg")
    masked.paste((160, 200, 230), (0, round(0.62 * masked.height), masked.width, masked.height))
    masked.save(folder / "masked.jpg")


def trainable_face_model(path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.PReLU(8), nn.Conv2d(8, 16, 7), nn.Flatten()).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.zeros(1, 3, 112, 112),), path, dynamo=False)


def write_tutorial_eyes(folder):
    ufpr.write_eyes(folder / "drawn", 7, 96)
    (folder / "eyes").mkdir()
    for path in (folder / "drawn/periocularCropped").iterdir():
        path.rename(folder / f"eyes/{path.name[2:5]}_{path.stem[-1]}_{int(path.stem[-3:-1])}.jpg")


@pytest.mark.slow
def test_the_tutorial_from_eye_images_ends_in_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tutorial_eyes(tmp_path)
    trainable_face_model(tmp_path / "face.onnx")
    output = follow(TUTORIALS[1])
    assert "105 faces, 210 crops, 7 identities" in output
    assert "With only 2 subject(s)" in output and "clearly better" not in output
    table, figure = re.findall(r"{(paper/.*)}", (ROOT / TUTORIALS[1]).read_text())
    assert "cosface" in Path(table).read_text() and Path(figure).read_bytes().startswith(b"%PDF")
    assert "seeds" in {row["kind"] for row in json.loads(Path("paper/results.json").read_text())}


def test_the_reference_is_that_of_the_code():
    for name, text in runpy.run_path(str(ROOT / "docs/reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "Run: python docs/reference.py"


def test_each_link_leads_to_a_page_and_its_heading_and_the_readme_has_every_page():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    for page in pages:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {target}#{anchor}"
    assert [page.name for page in pages[1:] if f"(docs/{page.name}" not in pages[0].read_text()] == []


@pytest.mark.parametrize("name", ocularshards.__all__)
def test_public_functions_document_each_argument(name):
    public = getattr(ocularshards, name)
    assert public.__doc__
    if inspect.isfunction(public) or name in ("Loader", "ShardSet", "Matcher", "Gallery"):
        documented = re.findall(r"^    (\w+): ", inspect.getdoc(public), re.MULTILINE)
        assert documented == list(inspect.signature(public).parameters)
