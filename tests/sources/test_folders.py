"""Images in any arrangement: labels, patterns, images of one eye, and folders inside archives."""

import io
import os
import re
import shutil
import tarfile
import zipfile
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st
from PIL import Image
from support import cli, compare, contents, embed, evaluate, load_model, statuses

from bench.layouts import ufpr
from ocularshards import (
    BuildOptions,
    EvaluateOptions,
    LandmarkOptions,
    OcularshardsError,
    ShardSet,
    TrainOptions,
    UnusablePhoto,
    build,
    train,
)
from ocularshards.tables.labels import read_labels

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")
PATTERN = r"(?P<identity>C\d+)S(?P<session>\d)I\d+(?P<side>[LR])"
ONE = {"workers": 1}


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    """A flat folder of thirty eye images for each of four people."""
    ufpr.write_eyes(root := tmp_path_factory.mktemp("eyes"), 4, 64)
    return (root / "periocularCropped").rename(root / "study")


@pytest.fixture(scope="module")
def flat(photos, tmp_path_factory):
    """The test photos under numbers, their landmarks, and rows of file, identity and sex."""
    folder, rows = tmp_path_factory.mktemp("flat") / "numbered", []
    folder.mkdir()
    header, *lines = (photos / "bb_landmark/loose_landmark_test.csv").read_text().replace('"', "").splitlines()
    for number, line in enumerate(lines):
        name, _, points = line.partition(",")
        shutil.copy(photos / "test" / f"{name}.jpg", folder / f"{number:03d}.jpg")
        lines[number] = f"{number:03d}.jpg,{points}"
        rows.append((f"{number:03d}.jpg", name[:7], "FM"[int(name[6]) % 2]))
    (folder / "landmarks.csv").write_text("\n".join([header, *lines]))
    return folder, rows


def table(path, rows, header="file,identity,sex", separator=","):
    path.write_text("\n".join([header, *(separator.join(row) for row in rows)]))
    return path


def test_a_table_says_who_is_who_and_its_other_columns_are_attributes(flat, test_set, tmp_path):
    folder, rows = flat
    labels = table(tmp_path / "labels.csv", [(*row, "big") for row in rows], "file,identity,sex,size")
    build(folder, tmp_path / "set", BuildOptions(labels=labels, **ONE))
    found, expected = ShardSet(tmp_path / "set"), ShardSet(test_set)
    assert found.jpegs(range(len(found))) == expected.jpegs(range(len(expected)))
    index = found.index().to_pydict()
    assert index["identity"] == expected.column("identity").tolist() and set(index["attribute_size"]) == {"big"}
    assert index["sex"] == ["FM"[int(name[6]) % 2] for name in index["identity"]]
    table(labels, [(*row[:2], "F", "big") for row in rows], "file,identity,sex,size")
    assert "input.labels was" in cli("build", folder, tmp_path / "set", "--labels", labels, fails=True)


def test_photos_without_a_label_and_labels_without_a_photo_are_accounted_for(flat, tmp_path):
    folder, rows = flat
    labels = table(tmp_path / "labels.csv", [*rows[2:], rows[5], ("001.jpg", "NA", "F"), ("absent.jpg", "x", "F")])
    output = cli("build", folder, tmp_path / "set", "--labels", labels, "--keep-all")
    assert "1 photo(s) that the source lacks, such as absent.jpg" in output and "2  no_label" in output
    assert {status for name, status in statuses(tmp_path / "set").items() if name > "001"} == {"kept"}


CELLS = st.text("abcXYZ019_é", min_size=1, max_size=6)


@given(
    st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from([",", ";", "\t", " "]),
    st.sampled_from(["file identity Note", "File IDENTITY Note", "Filename Subject Note", "image_id label Note"]),
    st.sampled_from(["", "Labels of each image file\n\n", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_a_table_of_labels_may_be_saved_in_any_usual_way(tmp_path_factory, rows, separator, header, title, newline):
    rows = [(f"{file}.jpg", identity, note) for file, identity, note in rows]
    path = tmp_path_factory.getbasetemp() / "labels.txt"
    path.write_bytes((title + newline.join(separator.join(row) for row in [header.split(), *rows])).encode())
    assert read_labels(path).to_pylist() == [dict(zip(("file", "identity", "Note"), row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("file,identity\n000.jpg,a\n000.jpg,b", [], "two different rows for 000.jpg"),
        ("file,sex\n000.jpg,F", [], "has no column named identity"),
        ("file,subject,class\n000.jpg,a,b", [], "either of 'subject' and 'class' may be the identity"),
        ("ID,file,participant\n1,000.jpg,a", [], "either of 'ID' and 'participant' may be the identity"),
        ("file,label,wearer\n000.jpg,m,a", [], "either of 'label' and 'wearer' may be the identity"),
        ("id,file\n1,000.jpg\n2,001.jpg\n3,002.jpg", [], "'id' only numbers the rows"),
        ("file,identity\n000.jpg,Ann\n001.jpg,ann", [], "labels.csv has the identities 'Ann' and 'ann'"),
        ("file,identity\n000.jpg,#REF!", [], "labels.csv has the identity '#REF!'"),
        ("file;identity\n000.jpg;1,23457E+15", [], "the identity '1,23457E+15'"),
        ("file,identity,side\n000.jpg,a,left", [], "whole faces: they have landmarks in landmarks.csv"),
        ("file,identity,sex,Sex\n000.jpg,a,F,F", [], "two columns named sex"),
        ("000.jpg,a,F", [], "needs a header"),
        ("file,identity", [], "a header and no rows"),
        ("file,identity\nother.jpg,a", [], "No row of"),
        ("file,identity,side\n000.jpg,a,middle", [], "The side of 000 is 'middle'"),
        ("file,identity,side,face\n000.jpg,a,L,1\n001.jpg,a,l,1", [], "000 and 001 have the same face"),
        ("file,identity,side\n000.jpg,a,L", ["--format", "folders"], "A side is for images of one eye"),
        ("file,identity\n000.jpg,a", ["--pattern", "(?P<identity>.)"], "either --labels or --pattern"),
        ("file,identity\n000.jpg,a", ["--format", "ms1m"], "--labels is for the format folders"),
        (None, ["--pattern", "(?P<identity"], "no regular expression"),
        (None, ["--pattern", r"(\d+)"], "no named group"),
        (None, ["--pattern", "(?P<identity>[a-c]+)_"], "found in no file's path. The first is 000.jpg"),
        (None, [], "--labels or --pattern"),
    ],
)
def test_bad_labels_name_their_cause_and_leave_nothing(flat, tmp_path, text, arguments, message):
    if text is not None:
        (tmp_path / "labels.csv").write_text(text)
        arguments = ["--labels", tmp_path / "labels.csv", *arguments]
    assert message in cli("build", flat[0], tmp_path / "set", *arguments, fails=True)
    assert not (tmp_path / "set").exists()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("ID,file,identity", "1,0.jpg,ann"),
        ("file,participant,region", "0.jpg,ann,NA"),
        ("image,label,Sex", "0.jpg,ann,F"),
        ("Subject photo list\nFile name,Subject ID", "0.jpg,ann"),
    ],
)
def test_a_column_is_the_identity_where_no_other_could_be_meant(tmp_path, header, row):
    (tmp_path / "labels.csv").write_text(f"{header}\n{row}\n")
    (found,) = read_labels(tmp_path / "labels.csv").to_pylist()
    assert found["identity"] == "ann" and list(found.values()) == row.split(",")


def blank_images(folder, names, shape=(8, 8)):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", shape, 9 * number).save(folder / name)
    return folder


@pytest.mark.parametrize("origin", ["folders", "pattern", "labels"])
def test_names_that_look_the_same_are_one_person(tmp_path, origin):
    people = ["Zoe\u0308\u00a0Li", "Zoë Li", "Zoë  Li\u200b", "Rene\u0301", "17", "17.0", "017"]
    files = [f"{name}/{at}.png" for at, name in enumerate(people)]
    labels = table(tmp_path / "labels.csv", zip(files, people, strict=True), "file,identity")
    given = {"folders": {}, "pattern": {"pattern": "(?P<identity>.+)/"}, "labels": {"labels": labels}}[origin]
    build(blank_images(tmp_path / "eyes", files), tmp_path / "set", BuildOptions(format="eyes", **given, **ONE))
    shards = ShardSet(tmp_path / "set")
    found = {source[-1]: name for source, name in zip(*map(shards.column, ("source", "identity")), strict=True)}
    assert [found[str(at)] for at in range(7)] == [*["Zoë Li"] * 3, "Rene\u0301", "17", "17", "017"]
    assert len(set(shards.labels)) == shards.manifest.counts.classes == 4


def test_folders_that_differ_in_letter_case_are_refused(tmp_path):
    folder = blank_images(tmp_path / "eyes", ["Ann/1.png", "ann/2.png", "bob/1.png"])
    with pytest.raises(OcularshardsError, match="'Ann' and 'ann', which differ only in letter case"):
        build(folder, tmp_path / "set", BuildOptions(format="eyes", **ONE))


def test_a_side_does_not_turn_photos_of_faces_into_eyes(flat, tmp_path):
    folder = blank_images(tmp_path / "tall", [f"{at:03d}.jpg" for at in range(4)], (8, 12))
    rows = [(f"{at:03d}.jpg", "ab"[at // 2], "left") for at in range(4)]
    sides, views = (table(tmp_path / f"{name}.csv", rows, f"file,identity,{name}") for name in ("side", "view"))
    with pytest.raises(OcularshardsError, match="4 of 4 tried are higher than wide"):
        build(folder, tmp_path / "no", BuildOptions(labels=sides, detector="none_at_hand", **ONE))
    assert build(folder, tmp_path / "eyes", BuildOptions(labels=sides, format="eyes", **ONE)).counts.crops == 4
    assert build(flat[0], tmp_path / "faces", BuildOptions(labels=views, keep_all=True, **ONE)).counts.crops == 8


def test_the_detector_tells_faces_with_a_side_from_eyes(real, eyes, tmp_path):
    shutil.copytree(real / "london", tmp_path / "faces", ignore=shutil.ignore_patterns("*.csv"))
    common = {"detector": real / "models/scrfd_500m_kps.onnx", **ONE}
    with pytest.raises(OcularshardsError, match="the detector finds one in 12 of 12"):
        build(tmp_path / "faces", tmp_path / "no", BuildOptions(pattern="(?P<identity>.+)/(?P<side>)", **common))
    assert build(eyes, tmp_path / "set", BuildOptions(pattern=PATTERN, **common)).counts.crops == 120


def test_ufpr_is_one_case_of_eye_images(eyes, tmp_path):
    build(eyes, tmp_path / "ufpr", BuildOptions(**ONE))
    pattern = r"(?<face>(?<identity>C\d+)S\dI\d+)(?<side>[LR])"
    build(eyes, tmp_path / "general", BuildOptions(pattern=pattern, format="eyes", **ONE))
    found, expected = contents(tmp_path / "general"), contents(tmp_path / "ufpr")
    assert found.pop("manifest.json") != expected.pop("manifest.json") and found == expected


@pytest.mark.parametrize("shape", [(240, 160), (501, 401), (30, 90), (1001, 801)])
def test_an_eye_of_any_shape_is_not_stretched(tmp_path, shape):
    x, y = np.meshgrid(*(np.arange(side) - (side - 1) / 2 for side in shape))
    disc = np.uint8(255 * (np.hypot(x, y) < min(shape) / 3))
    for name in ("ann/1.png", "bob/1.png"):
        (tmp_path / "eyes" / name).parent.mkdir(parents=True)
        Image.fromarray(disc).save(tmp_path / "eyes" / name)
    manifest = build(tmp_path / "eyes", tmp_path / "set", BuildOptions(format="eyes", **ONE))
    bright = ShardSet(tmp_path / "set")[0][0][..., 0] > 127
    diameter = 113 * min(shape) / max(shape) * 2 / 3
    assert [bright.any(axis).sum() for axis in (0, 1)] == pytest.approx([diameter, diameter], abs=1.5)
    assert manifest.format_version == 2 and ShardSet(tmp_path / "set").column("side").tolist() == ["unknown"] * 2


@pytest.mark.parametrize(
    ("pattern", "genuine", "impostor", "probes"),
    [
        (r"(?P<face>(?P<identity>C\d+)S\dI\d+)(?P<side>[LR])", 4 * 105, 6 * 225, 4 * 14),
        (PATTERN, 8 * 105, 12 * 225, 8 * 14),
        (r"(?P<identity>C\d+)S\dI\d+(?P<side>L)", 4 * 105, 6 * 225, 4 * 14),
        (r"(?P<identity>C\d+)", 4 * 435, 6 * 900, 4 * 29),
    ],
    ids=["two eyes", "single eyes", "left eyes", "side unknown"],
)
def test_eye_images_train_evaluate_embed_and_compare(eyes, tmp_path, pattern, genuine, impostor, probes):
    build(eyes, tmp_path / "set", BuildOptions(pattern=pattern, format="eyes", size=49, **ONE))
    train(tmp_path / "set", run := tmp_path / "run", TrainOptions(net="tiny:net", batch_size=16, epochs=2))
    row = evaluate(run, tmp_path / "set", tmp_path / "report", EvaluateOptions(resamples=0)).results[0]
    assert (row["genuine"], row["impostor"]) == (genuine, impostor)
    search = EvaluateOptions(protocol="identification", resamples=0)
    assert evaluate(run, tmp_path / "set", tmp_path / "report", search).results[0]["mated_probes"] == probes
    embed(run, tmp_path / "set", tmp_path / "set.parquet")
    embed(run, eyes, tmp_path / "files.parquet", LandmarkOptions(pattern=pattern, format="eyes"))
    stored, direct = (
        {(row["source"], row["side"]): row["descriptor"] for row in pq.read_table(tmp_path / name).to_pylist()}
        for name in ("set.parquet", "files.parquet")
    )
    np.testing.assert_allclose([direct[key] for key in stored], list(stored.values()), atol=1e-5)
    side = "left" if "side" in pattern else None
    options, found = LandmarkOptions(format="eyes", side=side), None
    for names in (("C0001S1I01L", "C0002S1I01L"), ("C0003S1I01L", "C0004S1I01L"), ("C0001S1I02L", "C0002S1I02L")):
        # The poorest of the images is refused.
        with suppress(UnusablePhoto):
            found = compare(run, *(eyes / f"{name}.jpg" for name in names), options)
            first, second = (np.array(stored[name, side or "unknown"]) for name in names)
            cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
            assert found.score == pytest.approx(cosine, abs=1e-5)
    # A threshold for the mean of two eyes says nothing of one.
    assert (found.threshold is None) == ("face" in pattern)
    assert load_model(run).card.identities == [f"C000{number}" for number in range(1, 5)]


def packed(folder, path):
    if path.suffix == ".zip":
        return shutil.make_archive(path.with_suffix(""), "zip", folder.parent, folder.name)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        tar.add(folder, folder.name)
    return path


@pytest.mark.parametrize("name", ["download.zip", "download.tar", "download.tar.gz"])
def test_a_folder_in_an_archive_builds_as_the_unpacked_one(photos, model, tmp_path, name):
    shutil.copytree(photos / "test", folder := tmp_path / "people")
    shutil.copy(photos / "bb_landmark/loose_landmark_test.csv", folder / "landmarks.csv")
    (folder / "n000100").rename(folder / "Zoë")
    (folder / "landmarks.csv").write_text((folder / "landmarks.csv").read_text().replace("n000100", "Zoë"))
    # tar stores the second of these as a link.
    os.link(folder / "Zoë/0001_01.jpg", folder / "Zoë/copy.jpg")
    options = BuildOptions(format="folders", **ONE)
    build(folder, tmp_path / "unpacked", options)
    for number, source in enumerate((archive := packed(folder, tmp_path / name), f"{archive}/people")):
        build(source, tmp_path / f"set{number}", options)
        assert contents(tmp_path / f"set{number}") == contents(tmp_path / "unpacked")
    assert embed(model, archive, tmp_path / "out/d.parquet") == embed(model, folder, tmp_path / "d.parquet")
    assert list((tmp_path / "out").iterdir()) == [tmp_path / "out/d.parquet"]


def test_labels_may_lie_in_the_archive_too(flat, tmp_path):
    shutil.copytree(flat[0], tmp_path / "data/images")
    table(tmp_path / "data/labels.csv", flat[1])
    archive = packed(tmp_path / "data", tmp_path / "data.zip")
    assert (
        build(archive, tmp_path / "set", BuildOptions(labels=f"{archive}/data/labels.csv", **ONE)).counts.identities
        == 10
    )
    assert ShardSet(tmp_path / "set").manifest.dataset == tmp_path.name.lower()
    assert f"{archive}/data/absent does not exist" in cli(
        "build", f"{archive}/data/absent", tmp_path / "other", fails=True
    )


def test_a_broken_or_escaping_archive_is_refused(flat, tmp_path):
    whole = packed(flat[0], tmp_path / "whole.tar.gz").read_bytes()
    (tmp_path / "cut.tar.gz").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "cut.zip").write_bytes(b"PK\3\4" + bytes(100))
    with zipfile.ZipFile(tmp_path / "up.zip", "w") as archive:
        archive.writestr("../../../../escaped.jpg", b"")
    with tarfile.open(tmp_path / "link.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("ann/1.jpg"), io.BytesIO())
        link = tarfile.TarInfo("ann/2.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(flat[0] / "000.jpg")
        tar.addfile(link)
    causes = {"cut.tar.gz": "is cut off", "cut.zip": "is cut off", "up.zip": "lies outside", "link.tar": "a link to no"}
    for name, cause in causes.items():
        assert re.search(f"{name}.* {cause}", cli("build", tmp_path / name, tmp_path / "set", fails=True))
    assert not list(tmp_path.rglob("escaped.jpg")) and not (tmp_path / "set").exists()
