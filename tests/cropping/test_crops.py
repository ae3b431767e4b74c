import io
import re

import cv2
import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image, ImageOps
from support import smooth_picture

from bench.quality import exact_crop
from ocularshards.cropping import jpeg
from ocularshards.cropping.batching import run_alone
from ocularshards.cropping.crops import cut_eyes, cut_face, resize_eye
from ocularshards.cropping.geometry import Affine, eye_strip, screen
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected, Status

places, angles = st.floats(-500, 500), st.floats(-1.4, 1.4)
EYES = [100.0, 110.0, 190.0, 120.0]


def saved(image, kind="JPEG", **options):
    image.save(buffer := io.BytesIO(), kind, **{"quality": 95} | options)
    return buffer.getvalue()


def eyes_of(data, eyes=EYES):
    crops = run_alone(None, cut_eyes(Photo(data), eyes, 113, 113))
    return {side: crop[..., :3].astype(float) for side, crop in crops.items()}


def resized(data, size):
    return run_alone(None, Photo(data).resized(size))


def face_at(x, y, distance, angle, nose=0.0):
    along, down = np.array([np.cos(angle), np.sin(angle)]), np.array([-np.sin(angle), np.cos(angle)])
    return np.ravel([(x, y) + distance * (a * along + b * down) for a, b in ((-0.5, 0), (0.5, 0), (nose, 0.6))])


@given(places, places, st.floats(5, 900), angles, st.integers(40, 200))
def test_the_eyes_land_in_the_middle_of_their_crops(x, y, distance, angle, spacing):
    face = face_at(x, y, distance, angle)
    view = eye_strip(face, 113, spacing)
    np.testing.assert_allclose([*view.at(56, 56), *view.at(56 + spacing, 56)], face[:4], atol=1e-6)
    assert view.a * view.e - view.b * view.d == pytest.approx((distance / spacing) ** 2)


@given(st.tuples(*[st.floats(-9, 9)] * 6), st.tuples(*[st.floats(-9, 9)] * 6), places, places)
def test_maps_compose(outer, inner, x, y):
    outer, inner = Affine(*outer), Affine(*inner)
    np.testing.assert_allclose(outer.after(inner).at(x, y), outer.at(*inner.at(x, y)), atol=1e-6)


@given(
    places,
    places,
    st.sampled_from([49.9, 50.1, 300]),
    st.floats(-3.1, 3.1),
    st.sampled_from([-0.41, -0.39, 0, 0.39, 0.41]),
)
def test_the_filters_do_not_depend_on_where_a_face_is_or_how_it_leans(x, y, distance, angle, nose):
    expected = Status.too_small if distance < 50 else Status.turned_away if abs(nose) > 0.4 else Status.kept
    assert screen(face_at(x, y, distance, angle, nose)[None], 50, 0.4)[0] == expected


def test_the_filters_limits_and_bad_landmarks():
    rows = {
        (0, 0, 50, 0, 25, 30): Status.kept,
        (0, 0, 50, 0, 45, 30): Status.turned_away,
        (60, 0, 0, 0, 30, 30): Status.eyes_swapped,
        (0, 0, np.nan, 0, 30, 30): Status.bad_landmarks,
        (0, 0, np.inf, 0, 30, 30): Status.bad_landmarks,
        (5, 5, 5, 5, 30, 30): Status.bad_landmarks,
        (0, 0, 60, 0, np.nan, np.nan): Status.kept,
    }
    assert screen(np.array(list(rows)), 50, 0.4).tolist() == list(rows.values())


@pytest.mark.parametrize("distance", [55, 113, 170, 300, 460, 950])
def test_crops_match_an_exact_resampling_without_a_slip(distance):
    side = 3 * distance
    eyes = face_at(side / 2 + 0.3, side / 2 - 0.2, distance, 0.2)[:4]
    across = np.arange(side)
    waves = 128 + 50 * np.sin(across[:, None] * 30 / distance) + 50 * np.sin(across * 25 / distance)
    data = saved(Image.fromarray(waves.round().astype(np.uint8)).convert("RGB"))
    pixels = np.asarray(Image.open(io.BytesIO(data)))
    for name, crop in eyes_of(data, eyes.tolist()).items():
        slips = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]) * 0.25 * max(1, distance / 113)
        exact, *slipped = (np.mean((crop - exact_crop(pixels, eyes.reshape(2, 2) + slip, name)) ** 2) for slip in slips)
        assert 10 * np.log10(255**2 / exact) > 42
        assert exact < min(slipped)


def test_the_left_eye_is_on_the_right_of_the_photo_and_both_noses_end_up_on_the_right():
    pixels = np.zeros((300, 339, 3), np.uint8)
    pixels[150, 113], pixels[150, 226], pixels[:, 160:180, 2] = (255, 0, 0), (0, 255, 0), 255
    crops = eyes_of(saved(Image.fromarray(pixels), "PNG"), [113, 150, 226, 150])
    assert (crops["right"][56, 56].tolist(), crops["left"][56, 56].tolist()) == ([255, 0, 0], [0, 255, 0])
    assert all(crop[:, -5:, 2].min() == 255 and crop[:, :100, 2].max() == 0 for crop in crops.values())


def test_pixels_outside_the_photo_are_black():
    crop = eyes_of(saved(Image.new("RGB", (200, 200), "white")), [20, 20, 133, 20])["right"]
    assert crop[:35].max() == crop[:, :35].max() == 0
    assert crop[37:, 37:].min() == 255


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("width", [1, 2])
def test_fine_stripes_in_a_large_photo_come_out_flat(kind, width):
    stripes = np.tile(np.arange(1400) // width % 2 * 255, (900, 1)).astype(np.uint8)
    for crop in eyes_of(saved(Image.fromarray(stripes), kind), [475.3, 440, 925.1, 455]).values():
        assert crop.std() < 4
        assert crop.mean() == pytest.approx(127.5, abs=2)


@pytest.mark.parametrize(
    "store",
    [
        lambda image: saved(image, progressive=True),
        lambda image: saved(image, subsampling=0),
        lambda image: saved(image, restart_marker_rows=1),
        lambda image: saved(image) + b"a camera's trailer",
        lambda image: saved(image.convert("CMYK")),
        lambda image: saved(image.convert("RGBA"), "PNG"),
        lambda image: saved(image, "BMP"),
        lambda image: saved(image, "WEBP", lossless=True),
    ],
)
def test_colour_formats_give_the_same_crops(store):
    image = smooth_picture(300, 260)
    assert np.abs(eyes_of(store(image))["left"] - eyes_of(saved(image, "PNG"))["left"]).mean() < 2


def test_grey_16_bit_and_transparent_photos():
    grey = smooth_picture(300, 260).convert("L")
    expected = eyes_of(saved(grey.convert("RGB"), "PNG"))["left"]
    for data in (saved(grey), saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG")):
        assert np.abs(eyes_of(data)["left"] - expected).mean() < 1
    assert eyes_of(saved(Image.new("RGBA", (300, 260), (255, 255, 255, 0)), "PNG"))["left"].max() == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_landmarks_are_those_of_the_upright_photo(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(smooth_picture(300, 260), kind, exif=exif)
    upright = saved(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), "PNG")
    assert np.abs(eyes_of(data)["left"] - eyes_of(upright)["left"]).mean() < 1
    assert np.abs(resized(data, 64).astype(float) - resized(upright, 64)).mean() < 1.5


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: b"<html>not found</html>",
        lambda data: data[: len(data) // 4],
        lambda data: data[:-200],
        lambda data: data[: len(data) // 4] + b"\xff\xd9",
        lambda data: data[:1500] + bytes(4096) + data[1500 + 4096 :],
    ],
)
def test_a_damaged_jpeg_is_rejected_not_cropped_half_grey(spoil):
    with pytest.raises(Rejected) as rejection:
        eyes_of(spoil(saved(smooth_picture(300, 260))))
    assert rejection.value.status == Status.corrupt


def test_a_huge_image_is_refused_before_it_is_decoded():
    data = saved(smooth_picture(64, 64))
    at = jpeg.read_header(data).height_offset
    for huge in (data[:at] + (30_000).to_bytes(2) * 2 + data[at + 4 :], saved(Image.new("1", (30_000, 8)), "PNG")):
        with pytest.raises(Rejected) as rejection:
            Photo(huge)
        assert rejection.value.status == Status.too_large


@given(st.integers(1, 90), st.integers(1, 90), st.booleans(), st.binary(max_size=40))
def test_the_header_parser_agrees_with_pillow(width, height, progressive, comment):
    data = saved(smooth_picture(width, height), progressive=progressive, comment=b"\xff\xc0" + comment)
    header = jpeg.read_header(data)
    assert (header.width, header.height, header.height_offset is None) == (width, height, progressive)


@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=4))
def test_any_damage_gives_crops_or_a_rejection(changes):
    data = bytearray(saved(smooth_picture(64, 64)))
    for at, value in changes:
        data[at] = value
    try:
        crops = eyes_of(bytes(data), [20, 30, 44, 30])
    except Rejected as rejection:
        assert rejection.status in (Status.corrupt, Status.too_large, Status.outside_photo)
    else:
        assert crops["left"].shape == (113, 113, 3)


@given(st.integers(1, 200), st.sampled_from([1, 2, 4, 8]))
def test_decoding_only_the_top_gives_the_same_rows(rows, shrink):
    data = saved(smooth_picture(203, 171))
    top, whole = (jpeg.decode(data, jpeg.read_header(data), shrink, count) for count in (rows, 999))
    assert len(top) == -(-min(rows, 171) // shrink)
    np.testing.assert_array_equal(top[:-1], whole[: len(top) - 1])


@given(st.floats(20, 1000), st.floats(-180, 180), st.floats(0, 300))
def test_a_crop_is_given_every_row_that_it_reads(distance, degrees, y):
    data, turn = saved(smooth_picture(400, 1200)), np.radians(degrees)
    eyes = [200, y, 200 + distance * np.cos(turn), y + distance * np.sin(turn)]
    view, whole = eye_strip(eyes, 113, 113), Photo(data)
    # A view of the last row has it decode and keep them all.
    whole.warp(view._replace(f=5000), 226, 113)
    np.testing.assert_array_equal(Photo(data).warp(view, 226, 113), whole.warp(view, 226, 113))


def test_a_face_crop_is_the_widened_box_with_a_short_side_of_129():
    pixels = np.zeros((400, 400, 3), np.uint8)
    pixels[100:250, 150:250] = 255
    face = run_alone(None, cut_face(Photo(saved(Image.fromarray(pixels), "PNG")), (150, 100, 100, 150), 113))["face"]
    rows, columns = np.nonzero(face[..., 0] > 127)
    assert face.shape[:2] == (194, 129)
    assert (columns.min(), columns.max(), rows.min(), rows.max()) == pytest.approx((15, 113, 22, 171), abs=1)


@pytest.mark.parametrize("side", [224, 250, 256, 512, 1001])
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_an_eye_that_is_cut_out_already_is_resized_without_aliasing_and_mirrored(kind, side):
    pixels = np.tile(np.arange(side) % 2 * 200, (side, 1)).astype(np.uint8)
    pixels[:, : side // 6] = 255
    photo = Photo(saved(Image.fromarray(pixels), kind))
    right, left = (run_alone(None, resize_eye(photo, side, 113))[side] for side in ("right", "left"))
    assert right[:, 30:-3].std() < 3
    scene = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)).resize((side, side))
    exact = Image.open(io.BytesIO(data := saved(scene, kind))).resize((113, 113), Image.Resampling.BICUBIC)
    assert cv2.PSNR(resized(data, 113), np.asarray(exact)) > 39
    np.testing.assert_array_equal(left, right[:, ::-1])


@pytest.mark.parametrize("size", [(256, 256), (300, 170), (40, 90), (113, 113), (1, 1), (7, 200), (120, 200)])
def test_a_resized_eye_is_within_two_levels_of_pillow(size):
    # Black and white noise is the worst case, because the filter overshoots everywhere.
    image = Image.fromarray(255 * np.random.default_rng(0).integers(0, 2, (*size[::-1], 3), np.uint8))
    exact = ImageOps.contain(image, (113, 113), Image.Resampling.BICUBIC)
    left, top = (113 - exact.width) // 2, (113 - exact.height) // 2
    inside = resized(image, 113)[top : top + exact.height, left : left + exact.width]
    assert np.abs(inside.astype(int) - exact).max() <= 2


def before_each_restart(data, filler):
    scan = jpeg.read_header(data).scan
    return data[:scan] + re.sub(rb"\xff[\xd0-\xd7]", lambda found: filler + found[0], data[scan:])


def with_odd_scan(data):
    """As some phones write it."""
    at = jpeg.read_header(data).scan + 12
    return data[:at] + b"\0" + data[at + 1 :]


ODDITIES = {
    "padding before restarts": lambda data: before_each_restart(data, b"\x55\x2a\0"),
    "long padding before restarts": lambda data: before_each_restart(data, bytes(600)),
    "padding before the end": lambda data: data[:-2] + b"\x55" * 40 + data[-2:],
    "a frame of fixed size": lambda data: data[:-2] + bytes(5000) + data[-2:],
    "no end marker": lambda data: data[:-2],
    "zeros for an end marker": lambda data: data[:-2] + bytes(5000),
    "padding and a trailer with zeros": lambda data: data[:-2] + b"\x55" * 40 + data[-2:] + bytes(999) + b"video",
    "bytes between segments": lambda data: data[:20] + b"abc" + data[20:],
    "fill bytes before a marker": lambda data: data[:20] + b"\xff\xff" + data[20:],
    "an unknown JFIF version": lambda data: data[:11] + b"\x07" + data[12:],
    "odd scan parameters": with_odd_scan,
}


@pytest.mark.parametrize("form", [{}, {"restart_marker_rows": 1, "subsampling": 1}, {"progressive": True}])
@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_oddity_that_loses_no_pixel_keeps_the_photo_and_does_not_hide_a_loss(oddity, form):
    data, odd = saved(smooth_picture(301, 263), **form), ODDITIES[oddity]
    assert np.abs(eyes_of(odd(data))["left"] - eyes_of(data)["left"]).mean() < 2
    if "progressive" not in form:
        with pytest.raises(Rejected) as rejection:
            eyes_of(odd(data[: len(data) // 3] + data[-2:]))
        assert rejection.value.status == Status.corrupt


@pytest.mark.parametrize("mode", ["CMYK", "L", "RGB"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_cut_off_jpeg_of_any_kind_is_corrupt(mode, progressive):
    data = saved(smooth_picture(300, 260).convert(mode), progressive=progressive)
    for end in (b"", bytes(9000)):
        with pytest.raises(Rejected):
            eyes_of(data[: len(data) * 2 // 3] + end)
