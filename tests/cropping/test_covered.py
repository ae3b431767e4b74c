"""Masked faces and strips of both eyes. The figures of docs/crops.md come from `pytest -rP` on this file."""

import io
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw
from support import cli, smooth_picture, statuses

from ocularshards import BuildOptions, OcularshardsError, build
from ocularshards.building import cropper
from ocularshards.building.plan import resolve
from ocularshards.cropping.batching import run_alone, run_together
from ocularshards.cropping.crops import eyes_inside
from ocularshards.cropping.detector.network import Network
from ocularshards.cropping.detector.search import Detection, detect
from ocularshards.cropping.geometry import LANDMARKS
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Status
from ocularshards.sources.catalog import Catalog, Face
from ocularshards.tables.landmarks import read_landmarks

LIGHT_BLUE = (130, 190, 240)
COLOURS = (LIGHT_BLUE, (240, 240, 240), (20, 20, 20), (60, 120, 90))


@pytest.fixture
def scrfd(real):
    return real / "models/scrfd_500m_kps.onnx"


def faces_in(folder, table, step):
    """Yield the name, the image and the five landmarks, as complex numbers, of every so many photos."""
    for row in read_landmarks(table).to_pylist()[::step]:
        points = np.array([row[name] for name in LANDMARKS]).view(complex)
        yield row["source"], Image.open(folder / f"{row['source']}.jpg").convert("RGB"), points


def masked(image, points, colour=LIGHT_BLUE):
    outline = np.array([-1.05 + 0.4j, 0.25j, 1.05 + 0.4j, 0.95 + 1.3j, 0.5 + 1.85j, -0.5 + 1.85j, -0.95 + 1.3j])
    corners = points[:2].mean() + outline * (points[1] - points[0])
    ImageDraw.Draw(image := image.copy()).polygon(corners.view(float).tolist(), colour)
    return image


def cut(image, points, middle, width, above, below):
    """Return the part of an image around `middle`, in eye distances, and the eyes in it."""
    apart = abs(points[1] - points[0])
    box = np.array([middle - apart * complex(width / 2, above), middle + apart * complex(width / 2, below)])
    left, top, right, bottom = box.view(float).clip(0, image.size * 2).round().tolist()
    return image.crop((left, top, right, bottom)), points[:2] - complex(left, top)


def detected(network, images):
    photos = [Photo(np.asarray(image)) for image in images]
    found = run_together(network, [detect(network, photo, None, 0) for photo in photos])
    return [
        face if face and eyes_inside(photo, face.landmarks) else None for photo, face in zip(photos, found, strict=True)
    ]


def offset(face, eyes):
    return abs(np.array(face.landmarks[:4]).view(complex) - eyes[:2]).mean() / abs(eyes[1] - eyes[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "box", "least"),
    [
        ("mask", None, 0.97),
        ("forehead to mask", (2.2, 1, 0.45), 0.9),
        ("strip of 2.1 × 1", (2.1, 0.5, 0.5), 0.9),
        ("strip of 2 × 0.7", (2, 0.35, 0.35), 0.9),
    ],
)
def test_the_eyes_are_found_where_little_else_is_seen(real, scrfd, kind, box, least):
    network, faces = Network(scrfd), list(faces_in(real / "cfp/test", real / "cfp/test/landmarks.csv", 4))
    # The table is model-labelled too, so a face counts only where both models agree on the whole photo.
    plain = detected(network, [image for _, image, _ in faces])
    faces = [face for face, found in zip(faces, plain, strict=True) if found and offset(found, face[2]) < 0.15]
    cases = []
    for number, (_, image, points) in enumerate(faces):
        shown = masked(image, points, COLOURS[number % 4]) if "mask" in kind else image
        cases.append(cut(shown, points, points[:2].mean(), *box) if box else (shown, points))
    found = detected(network, [image for image, _ in cases])
    offsets = np.array([offset(face, eyes) for face, (_, eyes) in zip(found, cases, strict=True) if face])
    right, wrong = sum(offsets <= 0.25), sum(offsets > 0.25)
    print(f"{kind}: {right} right and {wrong} wrong of {len(cases)}, off by a median {np.median(offsets):.3f}")
    assert right >= least * len(cases) and wrong <= 0.01 * len(cases)


@pytest.mark.slow
def test_real_masks_are_found_and_single_eyes_seldom_pass_for_faces(real, scrfd):
    network, rng = Network(scrfd), np.random.default_rng(0)
    found = detected(network, [Image.open(path).convert("RGB") for path in sorted(real.glob("mfr2/*/*.png"))])
    assert len(found) == 134 and all(face and face.eye_line.real > 0 for face in found)
    faces = faces_in(real / "cfp/test", real / "cfp/test/landmarks.csv", 4)
    eyes = [cut(image, points, points[rng.integers(2)], 1, 0.5, 0.5)[0] for _, image, points in faces]
    taken = sum(map(bool, detected(network, eyes)))
    print(f"{taken} of {len(eyes)} single eyes are taken for faces")
    assert taken <= 0.01 * len(eyes)
    blank = [smooth_picture(200, 200 // (1 + seed % 3), seed) for seed in range(30)]
    noise = [rng.integers(256, size=(60, 180, 3), dtype=np.uint8) for _ in range(10)]
    assert not any(detected(network, blank + noise))


def test_a_face_that_the_first_pass_finds_costs_two_small_inputs(real, scrfd):
    shapes = []

    class Counting(Network):
        def __call__(self, inputs, *, large):
            shapes.extend(each.shape[:2] for each in inputs)
            return super().__call__(inputs, large=large)

    assert detected(Counting(scrfd), [Image.open(real / "london/001/001_03.jpg").crop((250, 250, 1100, 1100))])[0]
    assert shapes == [(48, 48), (128, 96)]


@pytest.mark.parametrize("has_table", [False, True])
def test_light_blue_masks_are_no_blue_skin_and_swapped_colours_still_are(real, scrfd, tmp_path, has_table):
    for name, image, points in faces_in(real / "cfp/test", real / "cfp/test/landmarks.csv", 60):
        for folder, order in (("true", [0, 1, 2]), ("swapped", [2, 1, 0])):
            (path := tmp_path / folder / f"{name}.jpg").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(masked(image, points))[..., order]).save(path)
    options = BuildOptions(detector=scrfd, workers=1, landmarks=real / "cfp/test/landmarks.csv" if has_table else None)
    assert build(tmp_path / "true", tmp_path / "set", options).counts.faces >= 12
    with pytest.raises(OcularshardsError, match="The skin is blue"):
        build(tmp_path / "swapped", tmp_path / "other", options)


@pytest.mark.parametrize(("colour", "status"), [(LIGHT_BLUE, Status.kept), ((200, 150, 130), Status.turned_away)])
def test_the_filter_on_pose_trusts_no_nose_that_lies_on_a_mask(monkeypatch, colour, status):
    async def guess(*_):
        return Detection((70, 80, 130, 80, 130, 115, 80, 150, 125, 150), 0.7, 100 + 100j, 170)

    monkeypatch.setattr(cropper.Cropper, "detect", guess)
    pixels = np.full((200, 200, 3), (200, 150, 130), np.uint8)
    pixels[100:] = colour
    options = resolve(BuildOptions(), "always", catalog=Catalog("", Path(), None))
    assert run_alone(None, cropper.Cropper(options, None).crop(Photo(pixels), Face(""))).status == status


def test_strips_build_and_their_landmarks_serve_again(real, scrfd, tmp_path):
    for name, image, points in faces_in(real / "london", real / "london/landmarks.csv", 4):
        (path := tmp_path / f"strips/{name}.jpg").parent.mkdir(parents=True, exist_ok=True)
        cut(image.convert("L"), points, points[:2].mean(), 2.3, 0.37, 0.32)[0].save(path)
    assert build(tmp_path / "strips", tmp_path / "set", BuildOptions(detector=scrfd, workers=1)).counts.faces == 10
    again = BuildOptions(landmarks=tmp_path / "set/faces.parquet", detector=scrfd, workers=1)
    build(tmp_path / "strips", tmp_path / "again", again)
    assert statuses(tmp_path / "again") == statuses(tmp_path / "set")
    assert pq.read_table(tmp_path / "again/index.parquet") == pq.read_table(tmp_path / "set/index.parquet")


@pytest.mark.parametrize("option", ["--check-landmarks", "--no-check-landmarks"])
@pytest.mark.parametrize(("width", "may_be_one_eye"), [(60, True), (130, False)])
def test_a_strip_is_never_said_to_be_one_eye(retinaface, tmp_path, option, width, may_be_one_eye):
    Image.new("L", (width, 60), 90).save(picture := io.BytesIO(), "JPEG")
    for number in range(4):
        (tmp_path / f"photos/p{number}").mkdir(parents=True)
        (tmp_path / f"photos/p{number}/1.jpg").write_bytes(picture.getvalue())
    said = cli("build", tmp_path / "photos", tmp_path / "set", "--detector", retinaface, option, fails=True)
    assert "--landmarks" in said and ("--format eyes" in said) == may_be_one_eye
