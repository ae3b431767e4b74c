"""Poor photos get no decision, and a search lets in the share of strangers that it is asked to."""

import math
import shutil
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from support import cli, evaluate, pixel_export

from ocularshards import BuildOptions, EvaluateOptions, Gallery, LandmarkOptions, Matcher, UnusablePhoto, build
from ocularshards.base.files import sha256
from ocularshards.base.records import encode
from ocularshards.inference.descriptors import unit_length, write_descriptors
from ocularshards.inference.quality import Quality
from ocularshards.inference.thresholds import Tail, Threshold, Thresholds, thresholds_path
from ocularshards.tables.landmarks import read_landmarks

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")

TABLE = "bb_landmark/loose_landmark_test.csv"
UNCHECKED = LandmarkOptions(check_landmarks=False)


def covered(image, points, eyes=(0, 1), colour=(15, 15, 15)):
    image, radius = image.copy(), 0.45 * math.dist(*points[:2])
    for x, y in points[list(eyes)]:
        ImageDraw.Draw(image).rectangle((x - radius, y - radius, x + radius, y + radius), colour)
    return image


def shrunk(image, points):
    scale = 3 / math.dist(*points[:2])
    return image.resize((max(1, round(scale * image.width)), max(1, round(scale * image.height)))).resize(image.size)


SPOILINGS = {
    "sunglasses": covered,
    "a hand": lambda image, points: covered(image, points, colour=(205, 160, 135)),
    "blur": lambda image, points: image.filter(ImageFilter.BoxBlur(0.3 * math.dist(*points[:2]))),
    "few pixels": shrunk,
    "darkness": lambda image, points: ImageEnhance.Brightness(image).enhance(0.04),
    "glare": lambda image, points: ImageEnhance.Brightness(image).enhance(6),
}


def first_photos(folder, table):
    """The first photo of each person, with its landmarks."""
    rows = {row["source"].split("/")[0]: row for row in reversed(read_landmarks(table).to_pylist())}
    paths = {person: folder / f"{row['source']}.jpg" for person, row in rows.items()}
    return [
        (Image.open(path).convert("RGB"), np.reshape(list(rows[person].values())[1:11], (5, 2)))
        for person, path in sorted(paths.items())
        if path.exists()
    ]


def embedded(matcher, photos, spoil=lambda image, points: image):
    found = []
    for image, points in photos:
        try:
            found.append(matcher.embed(spoil(image, points), landmarks=points))
        except UnusablePhoto as error:
            assert "too poor to be recognised" in str(error)
    return found


def passes(matcher, first, second):
    try:
        return matcher.compare(first, second).same
    except UnusablePhoto:
        return False


# The tiny network averages colours, so blur and few pixels hardly change its descriptors.
@pytest.mark.parametrize("name", ["sunglasses", "a hand", "darkness", "glare"])
def test_strangers_in_spoilt_photos_do_not_pass(shipped, photos, name):
    matcher, people = Matcher(shipped / "model.onnx", UNCHECKED), first_photos(photos / "test", photos / TABLE)
    assert len(embedded(matcher, people)) >= len(people) - 1
    assert not any(passes(matcher, *pair) for pair in combinations(embedded(matcher, people, SPOILINGS[name]), 2))


@pytest.mark.slow
def test_a_face_model_refuses_spoilt_real_photos_and_few_clean_ones(real, tmp_path):
    model = shutil.copy(real / "models/mobilefacenet_casia.onnx", tmp_path / "face.onnx")
    build(real / "cfp/test", tmp_path / "set", BuildOptions(crop="aligned", workers=1))
    evaluate(model, tmp_path / "set", tmp_path / "report", EvaluateOptions(resamples=0))
    matcher, people = (
        Matcher(model, UNCHECKED),
        first_photos(real / "cfp/train", real / "cfp/train/landmarks.csv")[:100],
    )
    assert len(embedded(matcher, people)) >= 97
    for name, spoil in SPOILINGS.items():
        passed = sum(passes(matcher, *pair) for pair in combinations(embedded(matcher, people[:50], spoil), 2))
        assert passed <= 0.01 * 50 * 49 / 2, name


def test_the_commands_name_the_poor_photo(shipped, photos, tmp_path):
    (image, points), *_ = first_photos(photos / "test", photos / TABLE)
    image.save(tmp_path / "clean.png")
    covered(image, points).save(tmp_path / "dark.png")
    row = ",".join(map(str, points[:2].ravel()))
    (tmp_path / "landmarks.csv").write_text(f"NAME_ID,P1X,P1Y,P2X,P2Y\nclean,{row}\ndark,{row}\n")
    clean, dark, model = tmp_path / "clean.png", tmp_path / "dark.png", shipped / "model.onnx"
    for arguments in (("compare", model, clean, dark), ("search", model, shipped / "gallery.parquet", dark)):
        output = cli(*arguments, "--no-check-landmarks", fails=True)
        assert f"Cannot use {dark}: it is too poor" in output and "Decision" not in output
    assert "Quality: " in cli("compare", model, clean, clean)


def test_thresholds_without_a_measure_of_quality_decide_nothing_until_evaluated_again(
    shipped, photos, test_set, tmp_path
):
    run = shutil.copytree(shipped / "run", tmp_path / "run")
    stored = Matcher(run, trust_code=True).thresholds
    released = replace(stored, quality=None, tail=None, genuine=(), one_eye=None, model=None, format_version=2)
    thresholds_path(run / "model.safetensors").write_bytes(encode(released))
    pair, options = sorted(photos.glob("test/n000100/*"))[:2], LandmarkOptions(landmarks=photos / TABLE)
    found = Matcher(run, options, trust_code=True).compare(*pair)
    assert found.same is None and "ocularshards evaluate" in found.undecided
    evaluate(run, test_set, tmp_path / "report", EvaluateOptions(resamples=0))
    assert Matcher(run, options, trust_code=True).compare(*pair).same is not None


LENGTH = 48


def templates(rng, people, each, spread=1.0):
    """People × photos × eyes × values. With `spread` below 1 they are more alike, as under another camera."""
    common = np.r_[0, 1, np.zeros(LENGTH - 2)] * 4 * (1 - spread)
    values = common + rng.standard_normal((people, 1, 1, LENGTH)) + 0.6 * rng.standard_normal((people, each, 2, LENGTH))
    return unit_length(values.reshape(-1, LENGTH).astype(np.float32)).reshape(values.shape)


def as_template(eyes):
    return dict(zip(("left", "right"), eyes, strict=True))


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    """A model whose thresholds are those of `templates`, and whose one ruin lies along the first axis."""
    path, rng = tmp_path_factory.mktemp("made-up") / "model.onnx", np.random.default_rng(0)
    pixel_export(path)
    first, second = templates(rng, 60_000, 1).reshape(2, -1, 2, LENGTH)
    quality, cosines = Quality.measure([np.eye(1, LENGTH, dtype=np.float32)], first, second), np.vecdot(first, second)

    def kind(impostor, **rest):
        points = {"0.001": Threshold(float(np.quantile(impostor, 0.999)), 0.001, 0.1)}
        return Thresholds(sha256(path), "", points, tail=Tail.fit(np.sort(impostor)), genuine=(0.0, 1.0), **rest)

    thresholds = kind(cosines.mean(axis=1), quality=quality, one_eye=kind(cosines.ravel()))
    thresholds_path(path).write_bytes(encode(thresholds))
    return Matcher(path)


def gallery_of(values, path):
    people, photos, eyes = np.indices(values.shape[:3]).reshape(3, -1).astype(str)
    keys = {"source": people + "/" + photos, "side": np.where(eyes == "0", "left", "right"), "identity": people}
    write_descriptors(
        path, [(pa.table({name: each.tolist() for name, each in keys.items()}), values.reshape(-1, LENGTH))]
    )
    return Gallery(path)


@pytest.mark.parametrize(("people", "each", "spread"), [(1, 1, 1), (40, 3, 1), (1000, 1, 1), (400, 2, 0.4)])
def test_a_search_lets_in_the_share_of_strangers_that_it_is_asked_to(made_up, tmp_path, people, each, spread):
    rng = np.random.default_rng(1)
    gallery = gallery_of(templates(rng, people, each, spread), tmp_path / "gallery.parquet")
    strangers = [as_template(eyes) for (eyes,) in templates(rng, 1500, 1, spread) if abs(eyes[:, 0]).max() < 0.2]
    assert 0.025 < np.mean([bool(made_up.search(gallery, each, top=1, fpir=0.05).identity) for each in strangers]) < 0.1


def test_a_search_ranks_without_deciding_where_the_pairs_are_too_few(made_up, tmp_path):
    values = templates(np.random.default_rng(2), 20, 3)
    gallery = gallery_of(values[:, :2], tmp_path / "gallery.parquet")
    found = made_up.search(gallery, as_template(values[7, 2]), top=99)
    assert found.identity == "7" and len({match.identity for match in found.matches}) == len(found.matches) == 20
    found = made_up.search(gallery, as_template(values[7, 2]), fpir=1e-8)
    assert found.matches[0].identity == "7" and found.identity is found.passing is None
    assert "too few pairs" in found.undecided


def test_the_one_usable_eye_is_used_at_its_own_threshold(made_up, tmp_path):
    values = templates(np.random.default_rng(3), 12, 2)
    values[..., 0] = 0
    ruin, (enrolled, probe) = np.eye(LENGTH, dtype=np.float32)[0], map(as_template, values[4])
    both, one = made_up.compare(enrolled, probe), made_up.compare(enrolled, probe | {"left": ruin})
    assert one.same and one.threshold.score > both.threshold.score
    assert one.score == pytest.approx(np.vecdot(*unit_length(values[4, :, 1])), abs=1e-5)
    with pytest.raises(UnusablePhoto, match="neither eye is usable in both"):
        made_up.compare(enrolled | {"right": ruin}, probe | {"left": ruin})
    # A ruined eye or photo in a gallery matches nobody either.
    values[0, 0, 0], values[1, 0] = ruin, ruin
    found = made_up.search(gallery_of(values[:, :1], tmp_path / "gallery.parquet"), probe | {"left": ruin})
    assert (found.identity, found.searched, len(found.passing)) == ("4", 11, 1)
    assert found.matches[0].score == pytest.approx(one.score, abs=1e-5)


def test_photos_that_pass_only_by_being_poor_alike_get_no_decision(made_up):
    level, axes = made_up.thresholds.points["0.001"].score, np.eye(LENGTH, dtype=np.float32)
    poor = 0.25
    shared = poor * axes[0] + np.sqrt(level + 0.01 - poor**2) * axes[1]
    first, second = (as_template([shared + np.sqrt(0.99 - level) * axes[at]] * 2) for at in (2, 3))
    with pytest.raises(UnusablePhoto, match="poor in the same way"):
        made_up.compare(first, second)
    assert made_up.compare(first, first).same


ONE_RUIN = Quality((np.array([1, 0], "<f2").tobytes(),), usual=1, least=0.602, least_alone=0.9, shared=0.1)


def test_a_photo_that_just_falls_short_is_not_said_to_have_the_quality_that_it_needs():
    with pytest.raises(UnusablePhoto, match=r"quality 0.60, where the model needs 0.61"):
        ONE_RUIN.check(np.array([[0.399, math.sqrt(1 - 0.399**2)]], np.float32), "photo")


@pytest.mark.filterwarnings("error")
def test_a_threshold_that_no_pair_reaches_spares_none():
    photos = np.ones((5, 2, 2), np.float32)
    assert ONE_RUIN.sparing(photos, photos, np.ones(5, np.float32), 1 + 1e-6) == ONE_RUIN
