"""Both errors of the checks on landmarks, on sample photos of real people: wrong crops kept, and good faces lost."""

import shutil
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import cli, compare

from ocularshards import BuildOptions, LandmarkOptions, OcularshardsError, ShardSet, build
from ocularshards.cropping import crops
from ocularshards.cropping.geometry import LANDMARKS
from ocularshards.tables.landmarks import read_landmarks

pytestmark = pytest.mark.slow


@pytest.fixture
def scrfd(real):
    return real / "models/scrfd_500m_kps.onnx"


def kept_eyes(folder):
    faces = pq.read_table(folder / "faces.parquet", filters=[("status", "=", "kept")]).to_pylist()
    return {face["source"]: np.reshape([face[name] for name in LANDMARKS[:4]], (2, 2)) for face in faces}


def wrong(found, truth):
    """How many are over a quarter of the eye distance off."""
    offsets = [
        np.linalg.norm(eyes - truth[name], axis=1).mean() / np.linalg.norm(truth[name][1] - truth[name][0])
        for name, eyes in found.items()
        if name in truth
    ]
    return sum(offset > 0.25 for offset in offsets)


def copy_of(source, target, names, change):
    """The named photos as `change(number, image)` gives them."""
    for number, name in enumerate(names):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        change(number, Image.open(source / f"{name}.jpg").convert("RGB")).save(f"{target / name}.jpg", quality=92)
    return target


@pytest.mark.parametrize("folder", ["vggface2-mini/train", "cfp/test"])
def test_sideways_and_upside_down_faces_get_the_right_eyes(real, scrfd, tmp_path, folder):
    build(real / folder, tmp_path / "upright", BuildOptions(detector=scrfd, detect="always"))
    upright = dict(list(kept_eyes(tmp_path / "upright").items())[::2])
    for turns in (1, 2, 3):
        turned = copy_of(
            real / folder, tmp_path / f"{turns}", upright, lambda _, image, t=turns: image.rotate(90 * t, expand=True)
        )
        truth = {}
        for name, eyes in upright.items():
            width, height = Image.open(real / folder / f"{name}.jpg").size
            for _ in range(turns):
                eyes, width, height = np.stack([eyes[:, 1], width - 1 - eyes[:, 0]], axis=1), height, width
            truth[name] = eyes
        build(turned, tmp_path / f"set{turns}", BuildOptions(detector=scrfd))
        found = kept_eyes(tmp_path / f"set{turns}")
        print(f"{folder}, {90 * turns} degrees: {len(found)} of {len(truth)} kept, {wrong(found, truth)} wrong")
        assert len(found) > 0.9 * len(truth) and wrong(found, truth) <= 0.01 * len(truth)


@pytest.mark.parametrize("folder", ["vggface2-mini", "cfp/train", "cfp/test", "london"])
def test_tables_that_fit_lose_no_more_than_one_face_in_200(real, scrfd, tmp_path, folder):
    unchecked = build(real / folder, tmp_path / "unchecked", BuildOptions(check_landmarks=False)).counts.faces
    for number, options in enumerate((BuildOptions(), BuildOptions(detector=scrfd))):
        kept = build(real / folder, tmp_path / f"{number}", options).counts.faces
        print(f"{folder}, {options.detector}: {kept} of {unchecked}")
        assert kept >= 0.995 * unchecked


def test_the_table_of_other_copies_of_the_photos_is_refused_and_the_detectors_own_passes(real, scrfd, tmp_path):
    lfw, loose = real / "lfw-a/lfw", {"detector": scrfd, "min_eye_distance": 0, "max_nose_offset": np.inf}
    with pytest.raises(OcularshardsError, match=r"lfw_landmark.txt do not fit.*off by a median 1\d%"):
        build(lfw, tmp_path / "set", BuildOptions(landmarks=real / "lfw-a/lfw_landmark.txt", **loose))
    assert build(lfw, tmp_path / "set", BuildOptions(**loose)).counts.faces >= 0.995 * 2320
    again = build(lfw, tmp_path / "again", BuildOptions(landmarks=tmp_path / "set/faces.parquet", **loose))
    assert again.counts.faces == ShardSet(tmp_path / "set").manifest.counts.faces
    assert "The limit is 50 px, and their median is 4" in cli("build", lfw, tmp_path / "usual", "--detector", scrfd)


CHANGES = {
    "capped": lambda _, image: image.resize([round(side * min(1, 300 / max(image.size))) for side in image.size]),
    "a quarter": lambda number, image: image if number % 4 else image.resize([side * 3 // 2 for side in image.size]),
    "a 20th": lambda number, image: image if number % 20 else image.resize([side * 2 // 3 for side in image.size]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("detecting", [False, True])
def test_a_partly_stale_table_is_refused_or_mended(real, scrfd, tmp_path, change, detecting):
    photos, table = real / "vggface2-mini/train", real / "vggface2-mini/bb_landmark/loose_landmark_train.csv"
    build(photos, tmp_path / "original")
    truth = kept_eyes(tmp_path / "original")
    copy = copy_of(photos, tmp_path / "copy", truth, CHANGES[change])
    for name in truth:
        truth[name] *= Image.open(copy / f"{name}.jpg").width / Image.open(photos / f"{name}.jpg").width
    options = BuildOptions(landmarks=table, max_loss=1, **{"detector": scrfd} if detecting else {})
    if change != "a 20th":
        with pytest.raises(OcularshardsError, match="do not fit the photos"):
            build(copy, tmp_path / "set", options)
        return
    build(copy, tmp_path / "set", options)
    found = kept_eyes(tmp_path / "set")
    print(f"{change}, detecting {detecting}: {len(found)} of {len(truth)} kept, {wrong(found, truth)} wrong")
    assert wrong(found, truth) <= 0.01 * len(found)


def test_images_of_one_eye_are_not_taken_for_faces(real, scrfd, model, tmp_path):
    build(real / "cfp/test", tmp_path / "set", BuildOptions(size=224))
    shards = ShardSet(tmp_path / "set")
    for row in range(0, 1500, 3):
        (folder := tmp_path / "eyes" / f"person{shards.labels[row]}").mkdir(parents=True, exist_ok=True)
        (folder / f"{row}.jpg").write_bytes(shards.jpegs([row])[0])
    eye = next(folder.iterdir())
    for command in (
        ("build", tmp_path / "eyes", tmp_path / "out"),
        ("embed", model, tmp_path / "eyes", tmp_path / "d.parquet"),
        ("compare", model, eye, eye),
    ):
        assert "--format eyes" in cli(*command, "--detector", scrfd, fails=True)


def test_compare_detects_a_resized_photo_again(real, scrfd, model, tmp_path):
    names = read_landmarks(real / "london/landmarks.csv")["source"].to_pylist()[:6]
    bare = copy_of(real / "london", tmp_path / "bare", names, lambda at, image: image.resize((800 + 60 * at,) * 2))
    shutil.copytree(bare, beside := tmp_path / "beside")
    shutil.copy(real / "london/landmarks.csv", beside)

    def offset(pair, **options):
        """Between the eyes that the two copies of a photo are cut by, in eye distances."""
        with mock.patch.object(crops, "cut_eyes", wraps=crops.cut_eyes) as cut_eyes:
            compare(model, *pair, LandmarkOptions(detector=scrfd, **options))
        first, second = (np.reshape(call.args[1][:4], (2, 2)) for call in cut_eyes.call_args_list)
        return np.linalg.norm(first - second, axis=1).mean() / np.linalg.norm(second[1] - second[0])

    for name in names:
        pair = beside / f"{name}.jpg", bare / f"{name}.jpg"
        assert offset(pair, check_landmarks=False) > 0.25
        assert offset(pair) < 0.05
        with pytest.raises(OcularshardsError, match="the eyes are not where the table says"):
            compare(model, *pair)


@pytest.mark.parametrize(
    ("places", "said"),
    [
        ([(0, 600), (600, 600)], "could each be meant"),
        ([(0, 600), (600, 600), (1200, 600)], "shows 3 large faces. Taking the most central"),
        ([(0, 600), (600, 350), (950, 600)], "could each be meant"),
        ([(0, 200), (200, 600), (800, 200)], None),
    ],
)
def test_compare_says_which_of_several_faces_it_takes_or_refuses(real, scrfd, model, tmp_path, places, said):
    group, portraits = Image.new("RGB", (sum(places[-1]), 600), "white"), sorted(real.glob("london/*/*_03.jpg"))
    for (left, side), portrait in zip(places, portraits, strict=False):
        group.paste(Image.open(portrait).resize((side, side)), (left, (600 - side) // 2))
    group.save(tmp_path / "group.jpg")
    refused = said == "could each be meant"
    output = cli("compare", model, tmp_path / "group.jpg", portraits[1], "--detector", scrfd, fails=refused)
    assert said in output if said else "large faces" not in output
