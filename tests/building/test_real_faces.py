"""On sample photos of real people. docs/architecture.md says what their folder holds."""

import csv
import hashlib
import os
import shutil

import cv2
import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import COMMAND, cli, compare, run, statuses

from bench.quality import median_psnr
from ocularshards import BuildOptions, EvaluateOptions, LandmarkOptions, OcularshardsError, ShardSet, build
from ocularshards.cropping.geometry import TEMPLATE
from ocularshards.evaluation import protocols
from ocularshards.sources import recordio
from ocularshards.synthetic.vggface2 import write_split
from ocularshards.tables.landmarks import read_landmarks

EYES = ("p1x", "p1y", "p2x", "p2y")


@pytest.fixture
def scrfd(real):
    return real / "models/scrfd_500m_kps.onnx"


def eyes_of(table):
    return {row["source"]: np.reshape([row[name] for name in EYES], (2, 2)) for row in table.to_pylist()}


def misses(folder, truth):
    """For each face, how far off its eyes are, in eye distances."""
    found = eyes_of(pq.read_table(folder / "faces.parquet"))
    return [
        np.linalg.norm(found[name] - eyes, axis=1).mean() / np.linalg.norm(eyes[1] - eyes[0])
        for name, eyes in truth.items()
    ]


def test_the_vggface2_sample_keeps_what_the_papers_filters_keep(real, tmp_path):
    counts = build(real / "vggface2-mini", tmp_path / "train").counts
    assert (counts.faces, counts.crops, counts.identities) == (873, 1746, 79)
    assert counts.rejected == {"too_small": 1110, "turned_away": 25}
    counts = build(real / "vggface2-mini", tmp_path / "test", BuildOptions(split="test")).counts
    assert (counts.faces, counts.rejected["no_landmarks"]) == (182, 1)
    build(real / "london", tmp_path / "london")
    assert median_psnr(ShardSet(tmp_path / "train"), real / "vggface2-mini/train", 30) > 39
    assert median_psnr(ShardSet(tmp_path / "london"), real / "london", 12) > 39


def test_a_resized_upload_is_refused_and_faces_aligned_to_the_template_are_not(real, tmp_path):
    table = real / "vggface2-mini/bb_landmark/loose_landmark_test.csv"
    for row in read_landmarks(table).to_pylist():
        photo, points = (
            cv2.imread(str(real / f"vggface2-mini/test/{row['source']}.jpg")),
            np.reshape(list(row.values())[1:11], (5, 2)),
        )
        view, _ = cv2.estimateAffinePartial2D(points, np.reshape(TEMPLATE, (5, 2)), ransacReprojThreshold=999)
        for path, pixels in (
            (f"resized/{row['source']}", cv2.resize(photo, (256, 256))),
            (f"aligned/{row['source'][1:]}", cv2.warpAffine(photo, view, (112, 112))),
        ):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(f"{tmp_path / path}.jpg", pixels)
    assert "do not fit the photos" in cli(
        "build", tmp_path / "resized", tmp_path / "set", "--landmarks", table, fails=True
    )
    assert build(tmp_path / "aligned", tmp_path / "set", BuildOptions(detect="never")).counts.faces == 399


def test_records_read_back_as_mxnet_reads_them(real, tmp_path):
    offsets = dict(line.split() for line in (real / "ms1m-mini/train.idx").read_text().splitlines())
    expected = list(csv.DictReader((real / "ms1m-mini/expected.csv").read_text().splitlines()))
    with (real / "ms1m-mini/train.rec").open("rb") as file:
        records = [recordio.read_record(file, int(offsets[row["key"]])) for row in expected]
    assert [(record.labels[0], hashlib.sha256(record.payload).hexdigest()) for record in records] == [
        (int(row["label"]), row["jpeg_sha256"]) for row in expected
    ]
    assert build(real / "ms1m-mini", tmp_path / "set", BuildOptions(detect="never")).counts.crops == 76
    assert list(statuses(tmp_path / "set")) == [f"{row['label']}/{row['key']}" for row in expected]
    assert "is not MS1M" in cli("build", real / "recordio-other", tmp_path / "cars", fails=True)


def test_synthetic_faces_under_the_genuine_pose_list_give_the_papers_counts(real, tmp_path):
    listed = [line.removesuffix(".jpg") for line in (real / "test_posetemp_imglist.txt").read_text().split()]
    write_split(tmp_path / "root", "test", listed, eye_distance=14, posed=True)
    build(tmp_path / "root", tmp_path / "set", BuildOptions(split="pose", size=33, check_landmarks=False))
    shards = ShardSet(tmp_path / "set")
    trials = protocols.choose(shards, EvaluateOptions()).trials
    assert [part.among(np.ones(len(shards), bool)).counts for part in trials] == [
        (16_560, 135_056),
        (16_560, 135_056),
        (36_800, 135_056),
        (69_920, 405_168),
    ]


@pytest.mark.parametrize("folder", ["vggface2-mini/train", "cfp/test"])
def test_the_detector_finds_the_face_with_no_table_and_nobody_detects_twice(real, scrfd, tmp_path, folder):
    (source := tmp_path / "photos").mkdir()
    for identity in filter(os.path.isdir, (real / folder).iterdir()):
        (source / identity.name).symlink_to(identity)
    assert "on the CPU" in cli("build", source, tmp_path / "set", "--detector", scrfd, "--device", "cpu")
    faces = pq.read_table(tmp_path / "set/faces.parquet").to_pylist()
    assert np.mean([face["origin"] in ("detector", "glance") and face["score"] >= 0.5 for face in faces]) >= 0.99
    again = build(source, tmp_path / "again", BuildOptions(landmarks=tmp_path / "set/faces.parquet"))
    assert again.options.detect == "never"
    assert ShardSet(tmp_path / "again").index("source", "side", "checksum") == ShardSet(tmp_path / "set").index(
        "source", "side", "checksum"
    )


def test_a_looser_filter_cuts_no_eye_by_the_rough_landmarks_of_a_small_face(real, scrfd, tmp_path):
    (source := tmp_path / "photos").mkdir()
    for identity in sorted((real / "vggface2-mini/train").iterdir())[:6]:
        (source / identity.name).symlink_to(identity)
    build(source, tmp_path / "strict", BuildOptions(detector=scrfd))
    loose = {"landmarks": tmp_path / "strict/faces.parquet", "min_eye_distance": 25, "detector": scrfd}
    with pytest.raises(OcularshardsError, match=r"faces\.parquet has only rough landmarks .* --detect missing"):
        build(source, tmp_path / "loose", BuildOptions(**loose))
    build(source, tmp_path / "loose", BuildOptions(**loose, detect="missing"))
    build(source, tmp_path / "afresh", BuildOptions(**loose | {"landmarks": None}))
    kept = {name for name, status in statuses(tmp_path / "afresh").items() if status == "kept"}
    # No face that a new build keeps is judged by rough landmarks.
    faces = pq.read_table(tmp_path / "loose/faces.parquet").to_pylist()
    assert {face["origin"] for face in faces if face["source"] in kept or face["status"] == "kept"} == {"detector"}
    truth = eyes_of(pq.read_table(tmp_path / "afresh/faces.parquet"))
    rough = pq.read_table(tmp_path / "strict/faces.parquet", filters=[("origin", "=", "glance")])["source"].to_pylist()
    assert np.median(misses(tmp_path / "loose", {name: truth[name] for name in kept & {*rough}})) < 0.035


def rigid(source, path, kind):
    """The same weights, as exporters leave them that double each coarser level or build in a size of 160 px."""
    model = onnx.load(source)
    for number, node in enumerate(node for node in model.graph.node if node.op_type == "Resize"):
        values = np.float32([1, 1, 2, 2]) if kind == "doubling" else np.int64([1, 16, 10 << number, 10 << number])
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"rigid{number}"))
        node.input[2 if kind == "doubling" else 3 :] = [f"rigid{number}"]
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_value = 160
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("kind", ["scrfd", "retinaface", "doubling", "one size"])
def test_detected_eyes_are_near_the_pupils_that_londons_authors_marked(real, scrfd, tmp_path, kind):
    if kind == "retinaface":
        (scrfd := tmp_path / "retinaface.onnx").write_bytes(pytest.importorskip("retinaface.weights").WEIGHTS)
    elif kind != "scrfd":
        scrfd = rigid(scrfd, tmp_path / "rigid.onnx", kind)
    shutil.copytree(real / "london", tmp_path / "bare", ignore=shutil.ignore_patterns("*.csv"))
    pupils = eyes_of(read_landmarks(real / "london-pupils.csv"))
    for source in (real / "london", tmp_path / "bare"):
        build(source, out := tmp_path / f"{source.name}-set", BuildOptions(detect="always", detector=scrfd))
        assert np.median(misses(out, pupils)) < 0.035
    build(
        tmp_path / "bare",
        tmp_path / "mixed",
        BuildOptions(landmarks=real / "london-pupils.csv", detect="missing", detector=scrfd),
    )
    assert (
        sorted(pq.read_table(tmp_path / "mixed/faces.parquet")["origin"].to_pylist())
        == ["detector"] * 19 + ["table"] * 19
    )


def test_the_detector_takes_the_intended_face_upright_however_tight(real, scrfd, model, tmp_path):
    (folder := tmp_path / "photos/x").mkdir(parents=True)
    eyes, photo = (
        eyes_of(read_landmarks(real / "london-pupils.csv"))["001/001_03"],
        Image.open(real / "london/001/001_03.jpg"),
    )
    group = Image.new("RGB", (2400, 1350), "white")
    group.paste(Image.open(real / "london/002/002_03.jpg"), (-200, 0))
    group.paste(photo.resize((450, 450)), (975, 450))
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.rotate(90).save(folder / "turned.jpg", exif=exif)
    photo.crop((440, 480, 900, 1020)).save(folder / "tight.jpg")
    group.save(folder / "group.jpg")
    Image.new("RGB", (300, 300), "grey").save(folder / "wall.jpg")
    build(folder.parent, tmp_path / "set", BuildOptions(detector=scrfd))
    assert (
        max(
            misses(tmp_path / "set", {"x/turned": eyes, "x/tight": eyes - (440, 480), "x/group": eyes / 3 + (975, 450)})
        )
        < 0.1
    )
    assert statuses(tmp_path / "set")["x/wall"] == "no_face"
    assert (
        compare(model, folder / "turned.jpg", real / "london/001/001_03.jpg", LandmarkOptions(detector=scrfd)).score
        > 0.95
    )

    (tmp_path / "hint.csv").write_text("NAME_ID,P1X,P1Y,P2X,P2Y\nx/group,360,620,590,620")
    build(
        folder.parent,
        tmp_path / "hinted",
        BuildOptions(landmarks=tmp_path / "hint.csv", detect="always", detector=scrfd),
    )
    assert misses(tmp_path / "hinted", {"x/group": np.array([[376, 608], [608, 612]])})[0] < 0.1

    # Its rough landmarks, too, lead to that face and not to the one in the middle.
    options = {"detector": scrfd, "landmarks": tmp_path / "hint.csv", "detect": "always", "min_eye_distance": 400}
    photo.resize((2700, 2700)).save(folder / "large.jpg")
    build(folder.parent, tmp_path / "strict", BuildOptions(**options))
    options |= {"landmarks": tmp_path / "strict/faces.parquet", "detect": "missing", "min_eye_distance": 50}
    build(folder.parent, tmp_path / "again", BuildOptions(**options))
    assert misses(tmp_path / "again", {"x/group": np.array([[376, 608], [608, 612]])})[0] < 0.1


def test_insightfaces_pack_is_the_default_and_a_failed_download_is_explained(real, scrfd, tmp_path):
    # The proxy is a closed port, so that nothing is asked of the network.
    offline = os.environ | {"HOME": str(tmp_path), "https_proxy": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""}
    command = (*COMMAND, "build", real / "ms1m-mini", tmp_path / "set")
    output = run(*command, env=offline, fails=True)
    assert "--detect never uses the template" in output
    assert "Cannot download the pack buffalo_sc" in output and "Traceback" not in output
    (pack := tmp_path / ".insightface/models/buffalo_sc").mkdir(parents=True)
    shutil.copy(scrfd, pack / "det_500m.onnx")
    output = run(*command, env=offline)
    assert "non-commercial" in output and "76 crops" in output
    assert set(pq.read_table(tmp_path / "set/faces.parquet")["origin"].to_pylist()) == {"detector"}
    # A pack that is there already checks tables too.
    stale = (real / "lfw-a/lfw", tmp_path / "lfw", "--landmarks", real / "lfw-a/lfw_landmark.txt")
    assert "off by a median" in run(*COMMAND, "build", *stale, "--min-eye-distance", 0, env=offline, fails=True)
