"""Pixels of any depth, large pictures, and files that are no photos."""

import io
import sys

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, strategies as st
from PIL import Image
from support import cli, face_model, run, smooth_picture

from ocularshards import LandmarkOptions, Matcher, OcularshardsError
from ocularshards.cropping import decoding
from ocularshards.cropping.batching import run_alone
from ocularshards.cropping.geometry import Affine
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected

COLOUR = np.asarray(smooth_picture(60, 44))
GREY = COLOUR[..., 0]
LANDMARKS = [20, 18, 40, 18]


def pixels_of(data):
    photo = Photo(data)
    return photo.warp(Affine.zoom(1), photo.width, photo.height)[..., :3].astype(int)


def stored(values, kind, **options):
    if kind == "array":
        return values
    if kind == "tif":
        photometric = "rgb" if values.ndim == 3 else "minisblack"
        tifffile.imwrite(file := io.BytesIO(), values, photometric=photometric, **options)
        return file.getvalue()
    values = values[..., [2, 1, 0, 3][: values.shape[2]]] if values.ndim == 3 else values
    return cv2.imencode(".pgm" if kind == "ppm" and values.ndim == 2 else f".{kind}", values)[1].tobytes()


def with_noise(pixels, bits):
    """As a camera of so many bits gives them."""
    factor = 1 << bits - 8
    return pixels.astype(np.uint16) * factor + np.random.default_rng(0).integers(factor, size=pixels.shape, dtype="u2")


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("kind", ["png", "tif", "ppm", "array"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_any_depth_in_16_bits_gives_the_8_bit_copy(bits, kind, pixels):
    np.testing.assert_array_equal(pixels_of(stored(with_noise(pixels, bits), kind)), pixels_of(pixels))


@pytest.mark.parametrize("darkening", [1, 6])
@pytest.mark.parametrize("kind", ["tif", "array"])
@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("f4", white) for white in (1, 255, 1023, 65535)),
        *(("i4", white) for white in (255, 4095, 65535, 2**31 - 1)),
        *(("u2", white) for white in (1023, 65535)),
        ("f8", 1),
        ("f8", 1023 / 65535),
        ("i2", 32767),
        ("u4", 2**32 - 1),
    ],
)
def test_a_widened_photo_gives_its_8_bit_copy_even_if_it_is_dark(dtype, white, kind, darkening):
    for pixels in (GREY // darkening, COLOUR // darkening):
        values = (pixels / 255 * white).astype(dtype)
        assert np.abs(pixels_of(stored(values, kind)) - pixels_of(pixels)).max() <= 1


def test_the_photos_of_one_camera_keep_their_exposures():
    for exposure in (0.3, 0.5, 1):
        pixels = (GREY * exposure).astype(np.uint8)
        np.testing.assert_array_equal(pixels_of(with_noise(pixels, 12)), pixels_of(pixels))
    dark = GREY // 5
    dark[20:22, 30:32] = 255
    np.testing.assert_array_equal(pixels_of(with_noise(dark, 12)), pixels_of(dark))


@pytest.mark.parametrize(("dtype", "flaw", "shown"), [("u2", 65535, 255), ("u2", 30000, 255), ("f4", np.nan, 0)])
def test_a_few_failed_pixels_do_not_darken_the_rest(dtype, flaw, shown):
    values, pixels = with_noise(GREY, 10).astype(dtype), GREY.copy()
    values[5, :9], pixels[5, :9] = flaw, shown
    np.testing.assert_array_equal(pixels_of(stored(values, "tif")), pixels_of(pixels))


def test_floats_may_overshoot_or_be_centred():
    assert np.abs(pixels_of(COLOUR / 127.5 - 1) - COLOUR).max() <= 1
    assert np.abs(pixels_of(COLOUR / COLOUR.max() * 1.05) - np.minimum(COLOUR / COLOUR.max() * 268, 255)).max() <= 2


@pytest.mark.parametrize("kind", ["png", "tif", "array"])
def test_deep_transparency_is_black(kind):
    pixels = np.dstack([COLOUR, np.full_like(GREY, 255)])
    pixels[:9, :, 3] = 0
    values = pixels.astype(np.uint16) * [4, 4, 4, 257]
    np.testing.assert_array_equal(pixels_of(stored(values.astype(np.uint16), kind)), COLOUR * (pixels[..., 3:] > 0))


def test_deep_photos_are_turned_upright():
    values, exif = with_noise(COLOUR, 10), Image.Exif()
    exif[0x0112] = 6
    block = [np.frombuffer(exif.tobytes()[6:], np.uint8)]
    png = cv2.imencodeWithMetadata(".png", values[..., ::-1], [cv2.IMAGE_METADATA_EXIF], block)[1].tobytes()
    for data in (png, stored(values, "tif", extratags=[(0x0112, "H", 1, 6, True)], bigtiff=True)):
        np.testing.assert_array_equal(pixels_of(data), np.rot90(COLOUR, -1))


@given(st.sampled_from(["png", "tif", "ppm"]), st.integers(0, 300), st.integers(0, 255), st.booleans())
def test_a_damaged_deep_file_gives_pixels_or_a_rejection(kind, at, value, cut):
    data = bytearray(stored(with_noise(COLOUR, 10), kind))
    data[at] = value
    try:
        run_alone(None, Photo(bytes(data[:at] if cut else data)).resized(16))
    except Rejected:
        return
    assert not cut


@pytest.mark.parametrize("shrink", [1, 2, 8])
def test_strips_give_the_pixels_of_the_whole_picture(monkeypatch, shrink):
    image = Image.fromarray(np.dstack([COLOUR, GREY]))
    whole = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB").reduce(shrink)
    monkeypatch.setattr(decoding, "_STRIP", 700)
    np.testing.assert_array_equal(decoding.reduced(decoding.decode(image, None), shrink)[..., :3], whole)
    np.testing.assert_array_equal(image, np.dstack([COLOUR, GREY]))


UNDER_A_CAP = """
import pathlib, resource, sys, psutil
import ocularshards.cropping.decoding
from ocularshards.cropping.batching import run_alone
from ocularshards.cropping.photo import Photo
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + int(sys.argv[2]),) * 2)
try:
    print(run_alone(None, Photo(pathlib.Path(sys.argv[1]).read_bytes(), "large.png").resized(64)).max())
except ocularshards.OcularshardsError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_large_png_is_in_memory_once_and_less_room_is_explained(tmp_path):
    Image.new("RGBA", (6000, 6000), (200, 200, 200, 255)).save(path := tmp_path / "large.png", compress_level=1)
    decoded = 4 * 6000**2
    assert run(sys.executable, "-c", UNDER_A_CAP, path, decoded * 3 // 2) == "200\n"
    assert "not enough memory to decode large.png" in run(sys.executable, "-c", UNDER_A_CAP, path, decoded // 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_room_to_decode_a_picture_and_none_to_resize_it_is_explained(tmp_path):
    Image.new("L", (3000, 3000), 200).save(path := tmp_path / "large.png", compress_level=1)
    # At this size nothing is shrunk first, and the rows take 108 MB as floats.
    output = run(sys.executable, "-c", UNDER_A_CAP.replace("resized(64)", "resized(1000)"), path, 140 << 20)
    assert "not enough memory to resample large.png" in output


def test_a_command_that_runs_out_of_memory_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr("ocularshards.split", lambda *_, **__: np.empty(1 << 60, np.uint8))
    assert "Error: There is not enough memory. Unable to allocate" in cli("split", tmp_path, "a", "b", fails=True)


@pytest.fixture
def matcher(tmp_path):
    return Matcher(face_model(tmp_path / "face.onnx", ["N", 3, 112, 112]), LandmarkOptions(check_landmarks=False))


def test_a_matcher_takes_deep_files_arrays_and_images_of_pillow(matcher, tmp_path):
    (path := tmp_path / "deep.png").write_bytes(stored(with_noise(GREY, 12), "png"))
    expected = matcher.embed(GREY, landmarks=LANDMARKS)["face"]
    for photo in (path, Image.open(path), Image.fromarray(GREY), with_noise(GREY, 10)[..., None], GREY / 255):
        np.testing.assert_array_equal(matcher.embed(photo, landmarks=LANDMARKS)["face"], expected)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"\0\0\0\x20ftypisom", "is a video"),
        (b"RIFF\0\0\0\0AVI ", "is a video"),
        (b"\x1a\x45\xdf\xa3", "is a video"),
        (b"\0\0\0\x18ftypheic", "Convert it to JPEG or PNG"),
        (b"%PDF-1.7", "is a PDF"),
        (b"<html>Not found</html>", "is (a web page|text)"),
        (b"Not found\n", "is text"),
        (b"\x89PNG\r\n\x1a\n\0\0", "cut off"),
    ],
)
def test_a_file_that_is_no_photo_is_named_by_its_content(matcher, tmp_path, start, message):
    (path := tmp_path / "photo.jpg").write_bytes(start)
    for photo in (path, start):
        with pytest.raises(OcularshardsError, match=message):
            matcher.embed(photo, landmarks=LANDMARKS)


def test_a_url_is_refused_without_its_secret(matcher):
    url = "https://host.invalid/file?token=hunter2"
    for use in (matcher.embed, Matcher, lambda url: Matcher(matcher._run, LandmarkOptions(detector=url))):
        with pytest.raises(OcularshardsError, match="is a URL") as refusal:
            use(url)
        assert "hunter2" not in str(refusal.value)
