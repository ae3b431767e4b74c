"""Adding, listing and removing the people of a gallery."""

import errno
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import cli, pixel_export, run

from ocularshards import LandmarkOptions, OcularshardsError, UnusablePhoto, embed, enrol, search

TABLE = "bb_landmark/loose_landmark_test.csv"
EYES = LandmarkOptions(format="eyes")


@pytest.fixture
def pixels(tmp_path):
    pixel_export(tmp_path / "pixels.onnx")
    return tmp_path / "pixels.onnx"


def eyes(folder, *names):
    """An image of its own for each name, whatever the folder."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(list(name.encode())).integers(256, size=(33, 33, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / name)
    return folder


def test_people_are_enrolled_listed_found_and_removed(shipped, photos, tmp_path):
    model, gallery, table = shipped / "model.onnx", tmp_path / "people.parquet", ("--landmarks", photos / TABLE)
    probe = photos / "test/n000103/0001_01.jpg"
    assert "of 10 people" in cli("enrol", model, gallery, photos / "test", *table)
    assert "  n000103\n" in cli("enrol", model, gallery)
    assert "Identity: n000103" in cli("search", model, gallery, probe, *table)
    rows = pq.read_table(gallery).to_pylist()
    theirs = [np.float32(row["descriptor"]).tobytes() for row in rows if row["identity"] == "n000103"]
    assert all(each in gallery.read_bytes() for each in theirs)
    assert "of 9 people" in cli("enrol", model, gallery, "--remove", "N000103")
    assert not any(each in gallery.read_bytes() for each in [*theirs, b"n000103"])
    assert pq.read_table(gallery).to_pylist() == [row for row in rows if row["identity"] != "n000103"]
    assert "n000103" not in cli("search", model, gallery, probe, *table, "--top", 20).partition("rank")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["people.parquet"]


def test_a_poor_photo_is_named_and_the_others_are_enrolled(shipped, photos, tmp_path):
    folder = shutil.copytree(photos / "test/n000100", tmp_path / "photos/n000100")
    poor, gallery = folder / "0002_01.jpg", tmp_path / "people.parquet"
    Image.open(poor).point(lambda value: value // 40).save(poor)
    options = LandmarkOptions(landmarks=photos / TABLE, check_landmarks=False)
    done = enrol(shipped / "model.onnx", gallery, folder.parent, options)
    assert "too poor to be recognised" in done.refused[str(poor)] and "n000100/0002_01" not in done.added
    assert done.people == {"n000100": 8 - len(done.refused)}
    with pytest.raises(UnusablePhoto, match=r"0002_01\.jpg: it is too poor"):
        enrol(shipped / "model.onnx", gallery, poor, options, identity="Ann")
    assert enrol(shipped / "model.onnx", gallery).people == done.people


def test_a_photo_with_several_faces_is_refused(pixels, photos, retinaface, tmp_path):
    first, second = (
        np.asarray(Image.open(photos / f"test/n00010{at}/0001_01.jpg").resize((250, 250))) for at in (0, 1)
    )
    Image.fromarray(np.hstack([np.zeros_like(first), first, second])).save(tmp_path / "two.jpg")
    arguments = (tmp_path / "people.parquet", tmp_path / "two.jpg", "--identity", "Ann", "--detector", retinaface)
    assert "two.jpg: it shows several faces" in cli("enrol", pixels, *arguments, fails=True)
    assert not (tmp_path / "people.parquet").exists()


def test_a_model_that_was_never_evaluated_enrols_and_ranks_without_deciding(pixels, tmp_path):
    gallery, folder = tmp_path / "people.parquet", eyes(tmp_path / "eyes", "ann/1.png", "ann/2.png", "bob/1.png")
    assert "poor photos are not noticed" in cli("enrol", pixels, gallery, folder, "--format", "eyes")
    output = cli("search", pixels, gallery, folder / "bob/1.png", "--format", "eyes", "--fpir", 0.01)
    assert "-       bob (bob/1)" in output and "No decision" in output and "ocularshards evaluate" in output


def test_photos_are_told_apart_by_their_content_and_people_by_their_plain_names(pixels, tmp_path):
    gallery, folder = tmp_path / "people.parquet", eyes(tmp_path, "old/1.png", "new/1.png", "other/2.png")
    assert enrol(pixels, gallery, folder / "old", EYES, identity="Zoë  Li").added == ["Zoë Li/1"]
    done = enrol(pixels, gallery, [folder / "old", folder / "new/1.png"], EYES, identity="Zoe\u0308 Li ")
    assert len(done.added) == 1 and done.people == {"Zoë Li": 2}
    before = gallery.read_bytes()
    for given, options, message in (
        (folder / "old", {"identity": "Bob"}, "also a photo of Zoë Li"),
        (folder / "other", {"identity": "zoë li"}, "differ only in letter case"),
        (folder / "other", {}, "pass --identity"),
        (folder / "other", {"identity": " "}, "takes a name"),
        (folder / "other", {"remove": "Zoë Li"}, "either photos or --remove"),
        ((), {"remove": ["Zoë Li", "Bob"]}, "'Bob' is not in"),
    ):
        with pytest.raises(OcularshardsError, match=message):
            enrol(pixels, gallery, given, EYES, **options)
    with pytest.raises(OcularshardsError, match="gallery of people"):
        embed(pixels, folder / "old", gallery, EYES)
    pixel_export(tmp_path / "another.onnx", model="1" * 16)
    with pytest.raises(OcularshardsError, match="another model"):
        enrol(tmp_path / "another.onnx", gallery, folder / "other", EYES, identity="Bob")
    assert gallery.read_bytes() == before

    assert enrol(pixels, gallery, remove="zoë li").people == {}
    assert search(pixels, gallery, folder / "old/1.png", EYES).matches == []
    assert enrol(pixels, gallery, folder / "old", EYES, identity="ΝΙΚΟΣ İz").people == {"ΝΙΚΟΣ İz": 1}
    with pytest.raises(OcularshardsError, match="differ only in letter case"):
        enrol(pixels, gallery, folder / "other", EYES, identity="Νικος İz")
    assert enrol(pixels, gallery, remove="Νικος İz").people == {}


def test_folders_that_differ_only_in_case_are_refused_only_where_they_name_people(pixels, tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "eyes"
    for name in ("Ann", "ann"):
        (folder / name).mkdir(parents=True)
        Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8)).save(folder / name / "1.png")
    assert embed(pixels, folder, tmp_path / "all.parquet", EYES) == 2
    assert enrol(pixels, tmp_path / "one.parquet", folder, EYES, identity="Ann").people == {"Ann": 2}
    with pytest.raises(OcularshardsError, match="differ only in letter case"):
        enrol(pixels, tmp_path / "two.parquet", folder, EYES)


def test_a_file_of_embed_is_left_alone(shipped, photos):
    with pytest.raises(OcularshardsError, match="names no people"):
        enrol(shipped / "model.onnx", shipped / "gallery.parquet", photos / "test")


def test_enrolments_at_once_lose_nobody_and_keep_the_files_link_and_mode(pixels, tmp_path):
    names, gallery, link = [f"p{at}" for at in range(8)], tmp_path / "people.parquet", tmp_path / "link.parquet"
    folder = eyes(tmp_path / "eyes", *(f"{name}/1.png" for name in names))
    enrol(pixels, gallery, folder / "p0", EYES, identity="p0")
    gallery.chmod(0o600)
    link.symlink_to(gallery)
    with ThreadPoolExecutor(7) as threads:
        list(
            threads.map(
                lambda at: enrol(pixels, (gallery, link)[at % 2], folder / names[at], EYES, identity=names[at]),
                range(1, 8),
            )
        )
    assert (
        list(enrol(pixels, gallery).people) == names and link.is_symlink() and gallery.stat().st_mode & 0o777 == 0o600
    )


KILLED = """if True:
    import os, pyarrow.parquet
    from ocularshards.cli import main

    pyarrow.parquet.ParquetWriter.close = lambda writer: os._exit(9)
    main()
"""


def test_a_kill_or_a_full_disk_loses_nobody_and_leaves_no_copy_of_the_removed(pixels, tmp_path, monkeypatch):
    gallery, folder = tmp_path / "store/people.parquet", eyes(tmp_path / "eyes", "ann/1.png", "bob/1.png")
    enrol(pixels, gallery, folder, EYES)
    before, new = gallery.read_bytes(), eyes(tmp_path / "new", "cy/1.png")
    run(sys.executable, "-c", KILLED, "enrol", pixels, gallery, new, "--format", "eyes", fails=True)
    assert gallery.read_bytes() == before and list(gallery.parent.glob("*.partial"))

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OcularshardsError, match="No space left"):
        patch.setattr("os.fsync", full)
        enrol(pixels, gallery, new, EYES)
    assert gallery.read_bytes() == before
    assert enrol(pixels, gallery, remove="ann").people == {"bob": 1} and list(gallery.parent.iterdir()) == [gallery]
