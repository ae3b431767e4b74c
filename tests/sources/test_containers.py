"""Tars, RecordIO files and folders that are not what their names say, and the advice of each refusal."""

import gzip
import io
import lzma
import pickle
import re
import shlex
import shutil
import tarfile
import zipfile

import cv2
import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import cli, contents, smooth_picture, statuses

from bench.layouts import ms1m
from ocularshards import BuildOptions, OcularshardsError, build, sources
from ocularshards.building.workers import InProcess
from ocularshards.sources import unlabelled
from ocularshards.sources.catalog import Request, faces_of
from ocularshards.sources.photos import kind_of

pytestmark = pytest.mark.usefixtures("without_workers")

ALBUMS = ms1m.aligned_photos(4, 3)
PHOTO = ALBUMS[0][0]


def write(root, files):
    for name, content in dict(files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def tar(members):
    """A member whose content is text is a hard link to that name."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.LNKTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zipped(members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
    return packed.getvalue()


def samples(albums=ALBUMS, key="{}", first=0):
    photos = [(label, photo) for label, album in enumerate(albums, first) for photo in album]
    return [
        (f"{key.format(number)}.{suffix}", content)
        for number, (label, photo) in enumerate(photos)
        for suffix, content in (("cls", b"%d" % label), ("jpg", photo))
    ]


def in_folders(top=""):
    return [(f"{top}p{label}/{at}.jpg", photo) for label, album in enumerate(ALBUMS) for at, photo in enumerate(album)]


@pytest.fixture
def read(tmp_path):
    def catalog(path, **options):
        (tmp_path / "scratch").mkdir(exist_ok=True)
        return sources.read(Request(tmp_path / path, BuildOptions(**options), tmp_path / "scratch", InProcess()))

    return catalog


def albums_of(catalog):
    """Each identity's photos."""
    albums = {}
    for identity, face in zip(catalog.faces["identity"].to_pylist(), faces_of(catalog.faces), strict=True):
        albums.setdefault(identity, []).append(face.read(catalog.root))
    return sorted(map(sorted, albums.values()))


EXPECTED = sorted(map(sorted, ALBUMS))


def refusal(read, path, **options):
    with pytest.raises(OcularshardsError) as error:
        read(path, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("vggface2-0000.tar", tar(samples())),
        ("vggface2_train.tar", tar(samples())),
        ("vgg_people.tar", tar([(name.replace("/", "/day1/"), photo) for name, photo in in_folders()])),
        ("dots.tar", tar(samples(key="Ann_B._Smith_{}"))),
        ("versions.tar", tar(samples(key="./v1.2/img.{}"))),
        ("by-suffix.tar", tar(sorted(samples(), key=lambda member: member[0][-3:]))),
        ("macos.tar", tar([(f"a/{dot}{name}", content) for name, content in samples() for dot in ("._", "")])),
        ("download", tar(samples())),
        ("shard.TAR", gzip.compress(tar(samples()))),
        ("shard.zip", tar(samples())),
        ("people.tar.gz", zipped(in_folders())),
        ("people.bin", gzip.compress(tar(in_folders()))),
        ("colon.tar", tar(in_folders("scan 10:30/"))),
        ("twice.tar", tar(in_folders() * 2)),
        ("linked.tar", tar(in_folders("./") + [(name, name) for name, _ in in_folders("./")])),
        ("vggface2_train.tar", tar([(name.replace("p", "n00000", 1), photo) for name, photo in in_folders()] * 2)),
        ("shards.zip", zipped([("shards/0.tar", tar(samples()))])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_is_read_by_its_content(tmp_path, read, name, content):
    write(tmp_path, {name: content})
    assert albums_of(read(name)) == EXPECTED


def test_a_photo_is_not_given_the_class_of_a_neighbour_whose_key_is_shorter(tmp_path):
    members = {"J.jpg": b"j", "J.cls": b"0", "J.Doe.jpg": b"doe", "K.jpg": b"k", "K.cls": b"2", "J.Doe.cls": b"1"}
    folder = write(tmp_path, {"0.tar": tar(list(members.items()))})
    catalog = sources.read(Request(folder / "0.tar", BuildOptions(), folder, InProcess()))
    assert catalog.faces["source"].to_pylist() == ["0/J", "1/J.Doe", "2/K"]


@given(st.lists(st.text("ab1._ ", min_size=1, max_size=4), min_size=1, max_size=5, unique=True), st.randoms())
def test_each_photo_gets_the_class_of_its_own_key_in_any_order(tmp_path_factory, keys, random):
    members = [(f"k{key}.{end}", b"%d" % label) for label, key in enumerate(keys) for end in ("cls", "jpg")]
    random.shuffle(members)
    folder = write(tmp_path_factory.mktemp("keys"), {"0.tar": tar(members)})
    catalog = sources.read(Request(folder / "0.tar", BuildOptions(), folder, InProcess()))
    found = dict(zip(catalog.faces["source"].to_pylist(), faces_of(catalog.faces), strict=True))
    expected = {f"{label}/k{key}": b"%d" % label for label, key in enumerate(keys)}
    assert {source: face.read(folder) for source, face in found.items()} == expected


def test_a_samples_first_picture_is_its_photo(tmp_path, read):
    write(tmp_path, {"0.tar": tar([("7.face.jpg", PHOTO), ("7.mask.png", b"mask"), ("7.cls", b"3\n")])})
    assert albums_of(catalog := read("0.tar")) == [[PHOTO]] and catalog.faces["source"].to_pylist() == ["3/7"]


def test_records_and_pairs_are_read_by_their_content(tmp_path, read):
    ms1m.write_records(tmp_path, ALBUMS)
    (tmp_path / "train.rec").rename(tmp_path / "train.bin")
    assert albums_of(read("train.bin")) == EXPECTED
    write(tmp_path, {"pairs.pkl": pickle.dumps(([*ALBUMS[0][:2], *ALBUMS[1][:2]], [True, True]))})
    assert read("pairs.pkl").format == "bin"


@pytest.mark.parametrize("strays", [["samples.jpg"], ["assets/teaser.png", "cover.jpg"]])
def test_a_picture_beside_shards_is_left_out(tmp_path, read, strays):
    write(tmp_path / "shards", {"0.tar": tar(samples())} | dict.fromkeys(strays, PHOTO))
    assert albums_of(read("shards")) == EXPECTED


def test_a_picture_among_samples_has_no_label(tmp_path):
    write(tmp_path, {"0.tar": tar([("cover.jpg", PHOTO), *samples()])})
    counts = build(tmp_path / "0.tar", tmp_path / "set", BuildOptions(detect="never", workers=1)).counts
    assert (counts.faces, counts.identities, statuses(tmp_path / "set")["/cover.jpg"]) == (12, 4, "no_label")


def test_a_backup_beside_folders_is_no_source_and_a_doubtful_pair_is_settled(tmp_path, read):
    write(tmp_path / "people", [*in_folders(), ("backup.tar", tar(samples(ALBUMS[:1] * 4)))])
    assert albums_of(read("people")) == EXPECTED
    write(tmp_path / "both", [*in_folders()[2:4], ("0.tar", tar(samples()))])
    assert "--format webdataset or --format folders" in refusal(read, "both")
    assert albums_of(read("both", format="webdataset")) == EXPECTED
    assert albums_of(read("both", format="folders")) == sorted([[ALBUMS[0][2]], [ALBUMS[1][0]]])


@pytest.fixture
def download(tmp_path):
    """Tars as img2dataset writes them, with a table of identities beside them."""
    rows = ["file,identity"]
    for shard in range(3):
        keys = {f"{shard:05d}{label:04d}": album[shard] for label, album in enumerate(ALBUMS)}
        rows += [f"{key}.jpg,person{key[-1]}" for key in keys]
        members = [
            (key + end, data) for key, photo in keys.items() for end, data in ((".jpg", photo), (".json", b"{}"))
        ]
        write(tmp_path / "download", {f"{shard:05d}.tar": tar(members), f"{shard:05d}.parquet": b"PAR1"})
    return write(tmp_path / "download", {"labels.csv": "\n".join(rows).encode(), "preview.jpg": PHOTO})


def test_tars_without_classes_take_labels_or_a_pattern(download, tmp_path, read):
    assert "00000.tar have no .cls files. Say who is who with --labels or --pattern" in refusal(read, "download")
    labels = download / "labels.csv"
    for options in ({"labels": labels}, {"labels": labels, "format": "webdataset"}, {"pattern": r"(?P<identity>.)\."}):
        catalog = read("download", **options)
        assert (albums_of(catalog), catalog.dataset) == (EXPECTED, "download")
    assert len(read("download/0000[01]*", labels=labels).faces) == 8
    shutil.make_archive(tmp_path / "all", "zip", download)
    assert albums_of(read("all.zip", labels=tmp_path / "all.zip/labels.csv")) == EXPECTED


def test_tars_without_classes_build_and_embed_as_their_files_do(download, tmp_path):
    for path in download.glob("*.tar"):
        shutil.unpack_archive(path, tmp_path / "files/download", filter="data")
    options = BuildOptions(labels=download / "labels.csv", format="eyes", workers=1)
    for name, source in (("tars", download), ("unpacked", tmp_path / "files/download")):
        build(source, tmp_path / name, options)
    assert contents(tmp_path / "tars") == contents(tmp_path / "unpacked")
    with sources.opened(Request(download, BuildOptions(), tmp_path / "scratch", InProcess())) as request:
        assert len(unlabelled.read(request.path, request.options).faces) == 12


def test_no_photo_of_one_tar_replaces_that_of_another(tmp_path, read):
    write(tmp_path / "tars", {f"{at}.tar": tar([("ann_1.jpg", photo)]) for at, photo in enumerate(ALBUMS[0])})
    assert "ann_1.jpg is the name of two photos" in refusal(read, "tars", pattern="(?P<identity>.+)_")
    assert albums_of(read("tars/1.tar", pattern="(?P<identity>.+)_")) == [[ALBUMS[0][1]]]


@pytest.mark.parametrize(
    "names",
    [
        ("train-0000.tar", "train-0001.tar", "val-0000.tar"),
        ("0.tar", "1.tar", "test0.tar"),
        ("set1_00.tar", "set1_01.tar", "set2_00.tar"),
        ("a [b]-0-of-2.tar", "a [b]-1-of-2.tar", "c-0-of-1.tar"),
    ],
)
def test_splits_that_each_count_from_zero_are_refused_and_then_built_apart(tmp_path, read, names):
    parts = (samples(ALBUMS[:1]), samples(ALBUMS[1:2], first=1), samples(ALBUMS[2:]))
    write(tmp_path / "my tars", zip(names, map(tar, parts), strict=True))
    message = refusal(read, "my tars")
    assert message == refusal(read, "my tars", format="webdataset") == refusal(read, "my tars", format="ms1m")
    one, every = (shlex.split(quoted)[0] for quoted in re.findall(r"from ('.*?')", message))
    first, second = read(one), read(f"my tars/{names[2]}*")
    assert sorted(albums_of(first) + albums_of(second)) == EXPECTED and first.dataset != second.dataset
    assert (len(albums_of(merged := read(every))), merged.dataset) == (2, "my tars")


def test_splits_in_one_tar_are_refused_too(tmp_path, read):
    write(tmp_path, {"all.tar": tar(samples(ALBUMS[:2], "./train/{}") + samples(ALBUMS[2:], "./val/{}"))})
    message = refusal(read, "all.tar")
    assert "The folders 'train' and 'val' in" in message
    assert len(albums_of(read(shlex.split(message.rpartition("from ")[2][:-1])[0]))) == 2


def test_splits_with_classes_of_their_own_are_one_set(tmp_path, read):
    write(tmp_path / "tars", {"train.tar": tar(samples(ALBUMS[:2])), "val.tar": tar(samples(ALBUMS[2:], first=2))})
    assert albums_of(read("tars")) == EXPECTED


@pytest.mark.parametrize(
    ("train", "other", "name"),
    [("train", "val", "glint-val"), ("train/train", "test/train", "glint-test"), ("data", "images", "glint-images")],
)
def test_splits_of_records_do_not_share_identities(tmp_path, read, train, other, name):
    for stem in (train, other):
        ms1m.write_records(tmp_path, ALBUMS)
        write(tmp_path / "glint", {stem + end: (tmp_path / f"train{end}").read_bytes() for end in (".rec", ".idx")})
    assert read(f"glint/{other}.rec").dataset == name
    assert read(f"glint/{train}.rec").dataset == ("glint" if train.startswith("train") else "glint-data")


def test_a_set_that_was_begun_without_its_splits_name_keeps_its_name(tmp_path):
    ms1m.write_records(source := tmp_path / "glint/test", ALBUMS)
    begun = build(source, tmp_path / "set", BuildOptions(detect="never", name="glint", workers=1))
    assert build(source, tmp_path / "set", BuildOptions(detect="never", workers=1)) == begun


def numbered(folders):
    return {f"{folder}/{name}_{at}.jpg": b"" for folder, names in folders.items() for name in names for at in (1, 2)}


@pytest.mark.parametrize(
    "folders",
    [
        {"CLASSES_400_300_Part1": ["C1_S1"], "CLASSES_400_300_Part2": ["C3_S1"]},
        {"images": ["Ann_Lee", "Bo_Li"], "aligned images": ["Ann_Lee", "Bo_Li"]},
        {f"batch{number:02d}": [f"p{number}"] for number in range(30)},
        {"left": ["ann", "bob"], "right": ["ann", "bob"]},
        {"with_mask": ["ann", "bob"], "without_mask": ["ann", "bob"]},
        {"ann": ["ann"], "unknown": ["bob", "cy"]},
        {"Porto": [f"C{number}_S1" for number in range(5)], "Lisbon": [f"C{number}_S1" for number in range(5, 9)]},
        {copy: [f"Person_{number}" for number in range(16)] for copy in ("lfw", "funneled")},
        {"A": ["Ann_Lee", "Al_Roy", "Amy_Wu", "Abe_Fox"], "B": ["Bo_Li", "Bea_Ng", "Ben_Ode", "Bob_Ra"]},
        {".": ["ann", "bob"], "blurred": ["bob"]},
    ],
    ids=lambda folders: next(iter(folders)),
)
def test_parts_of_a_set_are_not_taken_for_people(tmp_path, read, folders):
    write(tmp_path / "root", numbered(folders))
    assert re.search("--labels or --pattern.* pass --format folders", refusal(read, "root"))
    people = read("root", pattern=r"(?P<identity>[^/]+)_\d\.jpg").faces["identity"].to_pylist()
    assert {*people} == {name for names in folders.values() for name in names}
    assert {*read("root", format="folders").faces["identity"].to_pylist()} == {*folders} - {"."}
    pattern = shlex.split(refusal(read, "root", side="left").rpartition("--pattern")[2][:-1])[0]
    assert {*read("root", side="left", pattern=pattern).faces["identity"].to_pylist()} - {""} == {*folders} - {"."}


@pytest.mark.parametrize(
    "folders",
    [
        {"ann photos": ["IMG"], "bob photos": ["IMG"]},
        {"male_01": ["x"], "female_01": ["x"]},
        {"subject1": ["x"], "subject2": ["x"]},
        {name: ["smile", "frown", "neutral", "scream", "wink"] for name in ("ann", "bob")},
        {f"p{at}": [f"S00{at}_{mood}" for mood in ("smile", "frown", "neutral", "wink")] for at in (1, 2)},
        {name: [f"{name}_{name[0]}{clip}" for clip in "wxyz"] for name in ("ann", "bob")},
        {f"p{month}": [f"IMG_20240{month}0{day}" for day in range(1, 6)] for month in (1, 2)},
        {f"p{at}": [f"video{10 * at + clip}" for clip in range(5)] for at in (1, 2)},
    ],
    ids=lambda folders: next(iter(folders.values()))[0],
)
def test_a_few_people_are_not_taken_for_parts(tmp_path, read, folders):
    write(tmp_path / "root", numbered(folders))
    assert {*read("root").faces["identity"].to_pylist()} == {*folders}


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "mp4v"), ("avi", "MJPG"), ("mkv", "mp4v")])
def test_a_video_is_called_one_whatever_its_name(tmp_path, read, suffix, codec):
    video = cv2.VideoWriter(path := str(tmp_path / f"clip.{suffix}"), cv2.VideoWriter.fourcc(*codec), 5, (64, 64))
    video.write(np.asarray(smooth_picture(64, 64)))
    video.release()
    write(tmp_path, dict.fromkeys(["my clip.tar", "people/ann/clip.dat"], (tmp_path / path).read_bytes()))
    for source in (path, "my clip.tar", "people"):
        assert re.search("is a video. .* ffmpeg -i .*clip", refusal(read, source))
    with pytest.raises(OcularshardsError, match="is a video"):
        unlabelled.read(tmp_path / path, BuildOptions())


PAGE = b"<!DOCTYPE html><html>Sign in"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00"


@pytest.mark.parametrize(
    ("files", "source", "cause"),
    [
        ({"a.zip": PAGE}, "a.zip", "a.zip is a web page"),
        ({"a/vggface2_train.tar.gz": PAGE}, "a", "train.tar.gz is a web page"),
        ({"a/0.tar": tar(samples()), "a/1.tar": POINTER}, "a", "1.tar is only a Git LFS pointer"),
        ({"a/train.rec": POINTER, "a/train.idx": POINTER}, "a", "train.rec is only a Git LFS pointer"),
        ({"a/0.tar": tar(samples()), "a/1.tar": b""}, "a", "1.tar is cut off"),
        ({"a.tar": lzma.compress(tar(samples()))}, "a.tar", "Unpack it"),
        ({"train.rec.gz": gzip.compress(bytes(range(256)) * 4)}, "train.rec.gz", "Unpack it"),
        ({"a/b.7z": b"7z\xbc\xaf\x27\x1c"}, "a", "b.7z is packed"),
        ({"a/data/0.parquet": b"PAR1"}, "a", "0.parquet is a Parquet table"),
        ({"a.tar": PHOTO}, "a.tar", "a.tar is one photo"),
        ({"a/ann/1": PHOTO}, "a", "ann/1. End their names in .jpg"),
        ({"a/ann/1.heic": b""}, "a", "1.heic. Convert those"),
        ({"a.tar": tar([("0.cls", b"ann"), ("0.jpg", PHOTO)])}, "a.tar", "holds 'ann', and no number"),
        ({}, "a/*.tar", "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_what_a_file_is(tmp_path, read, files, source, cause):
    write(tmp_path, files)
    assert cause in refusal(read, source)


@given(st.binary(max_size=600), st.sampled_from([b"", b"\x1f\x8b", b"\x1f\x8b\x08\0\0\0\0\0\0\3"]))
def test_any_bytes_have_a_kind_or_none(tmp_path_factory, content, start):
    folder = write(tmp_path_factory.getbasetemp(), {"anything": start + content})
    assert kind_of(folder / "anything") != "tar"


def test_most_photos_are_not_left_out_for_their_format(tmp_path, read, caplog):
    phone = [f"p{at % 4}/IMG_{at}" for at in range(13)]
    write(tmp_path / "root", [*in_folders(), *((f"{name}.HEIC", b"") for name in phone)])
    assert "13 photo(s) such as" in refusal(read, "root")
    write(tmp_path / "root", {f"{name}.jpg": PHOTO for name in phone})
    assert len(read("root").faces) == 25 and "Left out" not in caplog.text


@pytest.mark.parametrize("place", range(4))
def test_a_url_is_refused_without_its_secret(tmp_path, monkeypatch, place):
    monkeypatch.chdir(write(tmp_path, in_folders("people/")))
    url = "https://me:SECRET@127.0.0.1/data.zip?token=SECRET"
    arguments = [[url, "set"], ["people", url], *(["people", "set", flag, url] for flag in ("--labels", "--landmarks"))]
    output = cli("build", *arguments[place], "--workers", 1, fails=True)
    assert "https://127.0.0.1/data.zip is a URL" in output and "SECRET" not in output
    assert list(tmp_path.iterdir()) == [tmp_path / "people"]
