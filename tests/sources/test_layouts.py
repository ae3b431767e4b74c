"""Each source, in each of the forms in which users have it."""

import gzip
import io
import re
import shutil
import tarfile

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import HEADER, cli, contents, smooth_picture, statuses

from bench import inputs
from bench.layouts import ms1m, ufpr
from ocularshards import BuildOptions, OcularshardsError, ShardSet, build, info
from ocularshards.cropping.geometry import TEMPLATE
from ocularshards.sources.photos import walk
from ocularshards.synthetic.vggface2 import names_for, write_split

pytestmark = pytest.mark.usefixtures("without_workers")


def quickly(source, out, **options):
    return build(source, out, BuildOptions(workers=1, **options))


@pytest.mark.parametrize(
    ("pictures", "tables", "given"),
    [
        ("data/test", "meta/bb_landmark", "."),
        ("data/vggface2_test/test", "bb_landmark", "."),
        ("data/vggface2_test/test", "meta/bb_landmark", "data/vggface2_test/test"),
        ("test", "bb_landmark", "test"),
        ("val", "bb_landmark", "."),
    ],
)
def test_every_layout_of_vggface2_gives_the_same_set(photos, test_set, tmp_path, pictures, tables, given):
    shutil.copytree(photos / "test", tmp_path / "root" / pictures)
    shutil.copytree(photos / "bb_landmark", tmp_path / "root" / tables)
    quickly(tmp_path / "root" / given, tmp_path / "set", split="test" if given == "." else None)
    assert contents(tmp_path / "set") == contents(test_set)


def test_the_downloads_give_the_set_that_the_folder_gives(photos, train_set, tmp_path):
    downloads = inputs.as_downloads(photos, tmp_path / "downloads")
    quickly(downloads, tmp_path / "set", shard_size=64)
    assert contents(tmp_path / "set") == contents(train_set)

    archive = downloads / "vggface2_train.tar.gz"
    archive.write_bytes(archive.read_bytes()[:-5000])
    assert "vggface2_train.tar.gz is cut off" in cli("build", archive, tmp_path / "other", fails=True)


@pytest.mark.parametrize(
    "damage", ["cut", "gap", "checksum", "unfinished", "unfinished tar", "no end", "last header", "table"]
)
def test_a_damaged_download_is_refused(photos, tmp_path, damage):
    downloads = inputs.as_downloads(photos, tmp_path / "downloads")
    archive = downloads / ("bb_landmark.tar.gz" if damage == "table" else "vggface2_train.tar.gz")
    packed = archive.read_bytes()
    with tarfile.open(fileobj=io.BytesIO(plain := gzip.decompress(packed))) as tar:
        members = plain[: tar.getmembers()[-1].offset]
    if damage == "table":  # Far more follows the table than one read takes.
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(photos / "bb_landmark", "bb_landmark")
            (tmp_path / "more").write_bytes(bytes(8 << 20))
            tar.add(tmp_path / "more", "more")
        packed = archive.read_bytes()
    archive.write_bytes(
        {
            "cut": packed[:-5000],
            "gap": packed[:90_000] + packed[90_100:],
            "unfinished": packed[: len(packed) // 2] + bytes(4 << 20),
            "unfinished tar": members + bytes(4 << 20),
            "last header": members + b"?" * 512 + b"rest".ljust(1536, b"\0"),
            "no end": gzip.compress(members, 1),
        }.get(damage, packed[:-8] + bytes(4) + packed[-4:])
    )
    with pytest.raises(OcularshardsError, match=f"{archive.name} is cut off or damaged"):
        quickly(downloads, tmp_path / "set")


def test_a_subset_takes_the_whole_table_but_a_half_unpacked_copy_fails(photos, tmp_path):
    shutil.copytree(photos, root := tmp_path / "root")
    for folder in sorted((root / "train").iterdir())[5:]:
        shutil.rmtree(folder)
    assert "266 missing_photo" in cli("build", root, tmp_path / "set", fails=True)
    manifest = quickly(root, tmp_path / "set", landmarks=photos / inputs.TABLE)
    assert (manifest.counts.identities, manifest.counts.rejected["not_in_source"]) == (5, 266)


@pytest.mark.parametrize("factor", [0.5, 0.8, 1.3, 2])
@pytest.mark.slow
def test_a_resized_copy_is_refused(photos, tmp_path, factor):
    shutil.copytree(photos, root := tmp_path / "root")
    for path in root.glob("train/*/*"):
        image = Image.open(path)
        image.resize((round(image.width * factor), round(image.height * factor))).save(path)
    with pytest.raises(OcularshardsError, match=r"loose_landmark_train.csv do not fit the photos"):
        quickly(root, tmp_path / "set")
    assert not (tmp_path / "set").exists()


def test_swapped_eyes_are_named_as_the_cause(photos, tmp_path):
    text = (photos / inputs.TABLE).read_text().replace("P1X,P1Y,P2X,P2Y", "P2X,P2Y,P1X,P1Y")
    (tmp_path / "swapped.csv").write_text(text)
    assert "P1 and P2 are swapped" in cli(
        "build", photos, tmp_path / "set", "--landmarks", tmp_path / "swapped.csv", fails=True
    )


def test_a_folder_with_odd_names_litter_and_broken_files(tmp_path):
    root, image = tmp_path / "people", smooth_picture(300, 260)
    good = {"Zoë K/a b.c.JPG": "JPEG", "Zoë K/png.jpg": "PNG", "x/deep/er.png": "PNG", f"x/{'long' * 50}.jpeg": "JPEG"}
    for name, kind in (
        good | {"x/._litter.jpg": "JPEG", "x/nan.jpg": "JPEG", "x/unlisted.jpg": "JPEG", "cover.jpg": "JPEG"}
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name, kind)
    (root / "x/Thumbs.db").write_bytes(b"litter")
    (root / "x/IMG_1.HEIC").write_bytes(b"from a phone")
    (root / "x/cut.jpg").write_bytes((root / "cover.jpg").read_bytes()[:2000])
    (root / "x/loop").symlink_to(root)
    (root / "backup.tar.gz").write_bytes(b"")
    rows = [f"{name},100,110,190,120,145,160" for name in (*good, "x/cut", "x/gone")]
    (root / "Landmarks.csv").write_text("\n".join([HEADER, *rows, "x/nan,100,NaN,190,120,145,160"]))
    output = cli("build", root, tmp_path / "set")
    assert statuses(tmp_path / "set") == {name.rpartition(".")[0]: "kept" for name in good} | {
        "x/cut": "corrupt",
        "x/gone": "missing_photo",
        "x/nan": "bad_landmarks",
        "x/unlisted": "no_landmarks",
    }
    assert "4 faces, 8 crops, 2 identities of people" in output
    assert "1  corrupt" in output and "IMG_1.HEIC" in output and "cover.jpg" in output

    with (root / "Landmarks.csv").open("a") as table:
        table.write("\nx/cut,1,1,99,1,50,50")
    assert "two different rows for x/cut" in cli("build", root, tmp_path / "other", fails=True)


def lay_out(root, *places):
    for place in places:
        (root / place).mkdir(parents=True)
        smooth_picture(300, 260).save(root / place / "1.jpg")
    (root / "landmarks.csv").write_text("\n".join([HEADER, *(f"{at}/1,100,110,190,120,145,160" for at in places)]))
    return root


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (["female/ann", "female/eve", "male/bob", "male/cy"], "folders like female/ann"),
        (["masked/ann", "masked/bob", "plain/ann", "plain/bob"], "folders like masked/ann"),
        ([f"{letter}/{letter}{number}" for letter in "abcdefghijkl" for number in range(13)], "folders like a/a0"),
        (["lfw/ann", "lfw/bob"], "inner folders are the people, name "),
        (["train", "test", "extra"], "looks like a part of a set"),
    ],
)
def test_groups_of_people_are_not_taken_for_people(tmp_path, places, message):
    output = cli("build", root := lay_out(tmp_path / "root", *places), tmp_path / "set", fails=True)
    assert message in output and "--format folders" in output and not (tmp_path / "set").exists()
    assert quickly(root, tmp_path / "set", format="folders").counts.identities == len(
        {at.split("/")[0] for at in places}
    )


@pytest.mark.parametrize(
    "places",
    [
        ["ann/day1", "ann/day2", "bob/day1", "bob/day2"],
        ["ann/2024-05-01", "ann/2024-06-11", "bob/2024-05-02", "bob/2024-07-01"],
        ["ann/pictures", "bob/scans"],
        [f"person{person}/{clip}" for person in range(12) for clip in ("Xq3", "b7Z")],
    ],
)
def test_a_persons_own_folders_are_one_identity(tmp_path, places):
    built = quickly(lay_out(tmp_path / "root", *places), tmp_path / "set")
    assert built.counts.identities == len({place.split("/")[0] for place in places})


def test_one_folder_beside_a_list_of_identities_is_not_one_person(tmp_path):
    (lay_out(tmp_path / "root", "img_align") / "identity_list.txt").write_text("1.jpg 17")
    assert "identity_list.txt may say who is who" in cli("build", tmp_path / "root", tmp_path / "set", fails=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a_train.rec", "a_val.rec"], "a_train.rec"),
        (["inner/train.rec"], "inner/train.rec"),
        (["archive.zip"], "archive.zip. Name the one"),
    ],
)
def test_a_folder_without_photos_names_the_files_that_may_hold_them(tmp_path, files, message):
    for name in files:
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).touch()
    assert message in cli("build", tmp_path / "root", tmp_path / "set", fails=True)


def aligned_folders(root, channels=slice(None)):
    for label, album in enumerate(ms1m.aligned_photos(4, 4)):
        (folder := root / f"0_0_{label:07d}").mkdir(parents=True)
        for at, jpeg in enumerate(album):
            Image.fromarray(np.asarray(Image.open(io.BytesIO(jpeg)))[..., channels]).save(folder / f"{at}.png")
    return root


def test_aligned_faces_have_their_own_name_and_only_ms1m_has_ms1ms(tmp_path, monkeypatch):
    ms1m.write_records(records := tmp_path / "Glint360K/faces", ms1m.aligned_photos(3, 2))
    sources = (aligned_folders(tmp_path / "webface/imgs"), records, records / "train.rec")
    names = [quickly(source, tmp_path / f"set{at}", detect="never").dataset for at, source in enumerate(sources)]
    assert names == ["webface", "glint360k", "glint360k"]
    monkeypatch.setattr("ocularshards.sources.aligned.IDENTITIES", 3)
    assert quickly(records, tmp_path / "set", detect="never").dataset == "ms1m"


def test_red_and_blue_in_each_others_places_are_refused_or_swapped_back(tmp_path):
    true, blue = aligned_folders(tmp_path / "true"), aligned_folders(tmp_path / "blue", slice(None, None, -1))
    assert "--colours bgr" in cli("build", blue, tmp_path / "mended", "--detect", "never", fails=True)
    expected = quickly(true, tmp_path / "set", detect="never").shards
    assert quickly(blue, tmp_path / "mended", detect="never", colours="bgr").shards == expected
    assert quickly(blue, tmp_path / "as-is", detect="never", colours="rgb").shards != expected
    with pytest.raises(OcularshardsError, match="colours was bgr"):
        quickly(blue, tmp_path / "mended", detect="never", colours="rgb")


def test_a_filter_that_drops_most_photos_gives_its_limit_their_figure_and_its_option(photos, tmp_path):
    output = cli("build", photos, tmp_path / "set", "--min-eye-distance", 90, "--workers", 1)
    assert re.search(r"The limit is 90 px, and their median is [67]\d px. --min-eye-distance", output)
    assert "--max-nose-offset changes" in cli("build", photos, tmp_path / "other", "--max-nose-offset", 0.02)
    assert "limit" not in cli("build", photos, tmp_path / "usual")


@pytest.mark.parametrize("share", [4, 8])
def test_a_table_that_is_stale_for_some_photos_is_refused_without_a_detector(photos, tmp_path, share):
    shutil.copytree(photos, root := tmp_path / "root")
    for path in sorted(root.glob("train/*/*"))[::share]:
        image = Image.open(path)
        image.resize((image.width * 3 // 2, image.height * 3 // 2)).save(path)
    with pytest.raises(OcularshardsError, match="do not fit the photos"):
        quickly(root, tmp_path / "set")


def test_options_take_numpys_numbers_and_refuse_other_types():
    assert type(BuildOptions(size=np.int64(65)).size) is int
    for options in ({"size": 65.5}, {"name": 2024}, {"max_loss": "0.1"}):
        with pytest.raises(OcularshardsError, match=r"must be (a whole number|text|a number)"):
            BuildOptions(**options)


def test_a_build_that_loses_much_to_errors_fails_until_that_is_accepted(photos, tmp_path):
    shutil.copytree(photos, root := tmp_path / "root")
    for path in sorted(root.glob("train/*/*"))[::4]:
        path.write_bytes(b"")
    assert "corrupt: the file is cut off" in cli("build", root, tmp_path / "set", fails=True)
    assert "unfinished build" in cli("info", tmp_path / "set", fails=True)
    assert quickly(root, tmp_path / "set", max_loss=1).counts.rejected["corrupt"] > 40


def test_the_pose_split_is_unfiltered_in_the_lists_order_with_three_quarter_faces_at_80_px(tmp_path):
    listed = names_for([7, 2], 30)[::-1]
    write_split(tmp_path / "root", "test", listed, posed=True)
    quickly(tmp_path / "root", tmp_path / "pose", split="pose")
    shards = ShardSet(tmp_path / "pose")
    index = shards.index("source", "pose", "position").to_pylist()
    assert [row["source"] for row in index[::2]] == listed[:20] + listed[30:50]
    assert index[2 * 13] == {"source": listed[13], "pose": "three-quarter", "position": 3}
    assert shards.manifest.counts.rejected == {"profile": 20}
    # At 80 px, the last 33 columns of each crop show the same skin.
    overlap = [np.abs(shards[row][0][:, :79:-1].astype(float) - shards[row + 1][0][:, 80:]).mean() for row in (0, 26)]
    assert overlap[1] < 2 < overlap[0]


def test_size_spacing_and_face_crops_are_recorded_and_followed(photos, tmp_path):
    quickly(photos, tmp_path / "small", split="test", size=64, eye_spacing=48)
    assert ShardSet(tmp_path / "small")[0][0].shape == (64, 64, 3)
    assert info(tmp_path / "small")["options"]["eye_spacing"] == 48
    assert quickly(photos, tmp_path / "faces", split="test", crop="face").counts.crops == 80
    faces = ShardSet(tmp_path / "faces")
    assert {min(Image.open(io.BytesIO(jpeg)).size) for jpeg in faces.jpegs(range(80))} == {129}
    assert (faces[0][0].shape, set(faces.column("side"))) == ((113, 113, 3), {"face"})


def test_ms1m_gives_the_same_crops_from_records_tars_and_folders(tmp_path):
    albums = ms1m.aligned_photos(12, 3)
    ms1m.write_records(tmp_path / "records", albums)
    (tmp_path / "tars").mkdir()
    for label, album in enumerate(albums):
        (folder := tmp_path / "folders" / str(label)).mkdir(parents=True)
        with tarfile.open(tmp_path / "tars" / f"{label:02d}.tar", "w") as tar:
            for at, jpeg in enumerate(album):
                (folder / f"{at}.jpg").write_bytes(jpeg)
                (tmp_path / "label").write_text(str(label))
                tar.add(folder / f"{at}.jpg", f"{at}.jpg")
                tar.add(tmp_path / "label", f"{at}.cls")
    found = []
    for form in ("records", "tars", "folders"):
        manifest = quickly(tmp_path / form, tmp_path / f"{form}-set", detect="never", name="ms1m")
        shards = ShardSet(tmp_path / f"{form}-set")
        assert (manifest.people, manifest.counts.crops, shards.identities[10]) == ("drawn ms1m", 72, "10")
        found.append(sorted(zip(shards.labels.tolist(), shards.jpegs(range(72)), strict=True)))
    assert found[0] == found[1] == found[2]
    face = pq.read_table(tmp_path / "records-set/faces.parquet").to_pylist()[0]
    assert (face["origin"], face["p2x"]) == ("template", pytest.approx(TEMPLATE[2]))
    assert quickly(tmp_path / "records", tmp_path / "faces", crop="face").counts.crops == 36

    # Without its bookkeeping records, every record is read for its label.
    index = tmp_path / "records/train.idx"
    index.write_text("".join(line for line in index.read_text().splitlines(True) if not line.startswith("0\t")))
    assert (
        quickly(tmp_path / "records", tmp_path / "scanned", detect="never").checksum
        == info(tmp_path / "records-set")["checksum"]
    )
    for cut in (tmp_path / "records/train.rec", tmp_path / "tars/05.tar"):
        cut.write_bytes(cut.read_bytes()[:9216])
        assert f"{cut.name} is cut off" in cli("build", cut.parent, tmp_path / "cut", fails=True)


def test_thumbnails_of_112_px_are_not_cut_with_ms1ms_template(photos, tmp_path):
    for path in photos.glob("train/*/*"):
        (folder := tmp_path / "thumbs" / path.parent.name[1:]).mkdir(parents=True, exist_ok=True)
        image = Image.open(path)
        image.crop((0, image.height // 4, image.width, image.height)).resize((112, 112)).save(folder / path.name)
    output = cli("build", tmp_path / "thumbs", tmp_path / "set", "--detect", "never", fails=True)
    assert "the template do not fit" in output


def test_ufpr_is_resized_mirrored_and_keeps_its_lists(tmp_path):
    ufpr.write_eyes(root := tmp_path / "UFPR-Periocular", 6)
    ufpr.write_lists(root, 6)
    counts = quickly(root, tmp_path / "set").counts
    assert (counts.faces, counts.crops, counts.identities) == (90, 180, 6)
    shards = ShardSet(tmp_path / "set")
    for row, name in enumerate(("C0001S1I01L", "C0001S1I01R")):
        expected = np.asarray(Image.open(root / f"periocularCropped/{name}.jpg").resize((113, 113)), float)
        assert np.abs(shards[row][0] - (expected if row else expected[:, ::-1])).mean() < 2.5
    assert (len(shards.table("pairs.parquet")), len(shards.table("folds.parquet"))) == (3 * (420 + 90), 3 * 180)

    for path in root.glob("experimentalProtocol/**/*.txt"):
        path.write_bytes(
            ("\ufeffMy list\n\n" + path.read_text().lower().replace(" ", ";")).replace("\n", "\r\n").encode()
        )
    quickly(root / "periocularCropped", tmp_path / "resaved")
    for name in ("pairs.parquet", "folds.parquet"):
        assert ShardSet(tmp_path / "resaved").table(name).to_pylist() == shards.table(name).to_pylist()
    quickly(root, tmp_path / "other-way", left_letter="R")
    assert ShardSet(tmp_path / "other-way").column("side")[:2].tolist() == ["right", "left"]
    pairs = next(root.glob("experimentalProtocol/*/test_pairs/fold1/*.txt"))
    shutil.copy(pairs, pairs.with_name("pairs - Copy.txt"))
    assert "its pairs count twice" in cli("build", root, tmp_path / "twice", fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "set"], "nowhere does not exist"),
        (["empty", "set"], "no photos in empty"),
        (["bare", "set", "--detect", "never"], "no landmark table at bare/landmarks.csv"),
        (["bare", "set", "--landmarks", "absent.csv"], "Cannot read absent.csv"),
        (["bare", "set", "--detector", "absent.onnx"], "no detector at absent.onnx"),
        (["bare", "set", "--detector", "bare/ann/1.jpg"], "1.jpg is not an ONNX model"),
        (["bare/ann", "set"], "no identities"),
        (["photos", "set", "--split", "dev"], "'dev' is not one of"),
        (["photos", "set", "--workers", "0"], "--workers must be a whole number between"),
        (["photos", "set", "--pose-list", "list.txt"], "--pose-list is for --split pose"),
        (["photos", "set", "--left-letter", "R"], "--left-letter is for images of one eye"),
        (["photos", "set", "--split", "pose"], "no test_posetemp_imglist.txt"),
        (["photos/train", "set", "--split", "test"], "is VGGFace2's train split"),
        (["photos", "set", "--min-eye-distance", "9000"], "No face of photos is kept"),
        (["photos", "bare"], "bare/ann exists, and is no output"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing(photos, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "bare/ann").mkdir(parents=True)
    (tmp_path / "photos").symlink_to(photos)
    smooth_picture(99, 99).save("bare/ann/1.jpg")
    assert message in cli("build", *arguments, fails=True)
    assert not (tmp_path / "set").exists()
    assert list(contents(tmp_path / "bare")) == ["ann/1.jpg"]


@pytest.mark.parametrize("slow", [False, True])
def test_a_tree_lists_alike_from_fast_and_slow_storage_and_no_folder_stays_open(tmp_path, monkeypatch, slow):
    expected = [f"{person}/{day}/{shot}.jpg" for person in range(70) for day in "ab" for shot in range(2)]
    for name in (*expected, "3/.hidden/x.jpg", "3/a/notes.txt", "3/raw.heic"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "3/a/circle").symlink_to(tmp_path / "3")
    monkeypatch.setattr("ocularshards.sources.photos._SLOW_SECONDS", -1 if slow else 999)
    unread, open_files = [], psutil.Process().num_fds()
    assert sorted(walk(tmp_path, unread)) == sorted(expected) and unread == ["3/raw.heic"]
    next(walk(tmp_path))
    assert psutil.Process().num_fds() <= open_files
