"""A URL is refused wherever none is taken, and no message shows its secrets."""

from pathlib import Path

import click
import pytest
from hypothesis import given, strategies as st
from support import cli, eye_set, pixel_export

import ocularshards
from ocularshards.base.progress import log
from ocularshards.cli import main
from ocularshards.errors import OcularshardsError

# No such scheme exists, so nothing can be asked for it.
URL = "nowhere://ann:SECRET@host/file.parquet?token=SECRET"
EYE = "set-images/p0/0.png"
COMMANDS = {
    "build": ["set-images", "new-set", "--format", "eyes"],
    "info": ["set"],
    "verify": ["set"],
    "push": ["set", "set"],
    "preview": ["set", "sheet.png"],
    "split": ["set", "one", "two"],
    "overlap": ["set", "set", "shared.csv"],
    "train": ["--data", "set", "--out", "run"],
    "evaluate": ["model.onnx", "--data", "set", "--out", "report"],
    "embed": ["model.onnx", "set", "new.parquet"],
    "compare": ["model.onnx", EYE, EYE, "--format", "eyes"],
    "search": ["model.onnx", "gallery.parquet", EYE, "--format", "eyes"],
    "export": ["model.onnx", "new.onnx"],
    "demo": ["new-demo"],
}
PLACES = ("DIR", "CSV", "TABLE", "TXT", "LIST", "SET", "NAME_OR_FILE", "NAME_OR_PATH", "DESCRIPTORS.parquet")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locations")
    ocularshards.embed(pixel_export(folder / "model.onnx"), eye_set(folder / "set"), folder / "gallery.parquet")
    return folder


@pytest.mark.parametrize("name", COMMANDS)
def test_a_url_in_any_place_ends_the_command_without_its_secret_or_a_new_file(folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    words, before = COMMANDS[name], set(folder.iterdir())
    lines = [[*words[:at], URL, *words[at + 1 :]] for at, word in enumerate(words) if not word.startswith("--")]
    options = [each for each in main.commands[name].params if isinstance(each, click.Option) and each.metavar in PLACES]
    lines += [[*words, each.opts[0], URL] for each in options if each.opts[0] not in (*words, "--data")]
    for line in [*lines, [*words, URL]]:
        assert "SECRET" not in cli(name, *line, fails=True), line
        assert set(folder.iterdir()) == before, line


def test_a_url_that_has_been_made_a_path_is_refused(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(OcularshardsError, match=r"^A URL must be given as text[^@]*$"):
        ocularshards.embed("model.onnx", "set", Path("s3://ann:SECRET@bucket/d.parquet"))


@given(*[st.text("abc019%&=+-_~:.!*'", max_size=8)] * 2)
def test_no_error_or_note_has_a_password_or_a_query(before, after):
    secret = f"{before}SECRET{after}x"
    message = f"Cannot read 'https://ann:{secret}@host/a', nor s3://bucket/b?key={secret}. Try again."
    record = log.makeRecord(log.name, 30, "", 0, "%s", (message,), None)
    assert log.filter(record)
    assert record.getMessage() == str(OcularshardsError(message))
    assert record.getMessage() == "Cannot read 'https://host/a', nor s3://bucket/b. Try again."
