"""Dividing a set, and finding the people that two sets share."""

import csv
import shutil
from collections import Counter

import pytest
import webdataset
from hypothesis import given, strategies as st
from PIL import Image
from support import cli, contents, evaluate, load_model

from ocularshards import (
    BuildOptions,
    OcularshardsError,
    OverlapOptions,
    ShardSet,
    SplitOptions,
    TrainOptions,
    build,
    overlap,
    split,
    train,
    verify,
)
from ocularshards.shards.shardset import SetUnion
from ocularshards.tables.labels import as_csv, listed_identities

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")


def crops(folder):
    shards = ShardSet(folder)
    index = shards.index("source", "side", "identity", "key").to_pylist()
    return {tuple(row.values()): jpeg for row, jpeg in zip(index, shards.jpegs(range(len(shards))), strict=True)}


@pytest.mark.slow
def test_a_split_keeps_every_crop_and_shares_no_identity(train_set, tmp_path):
    parts = tmp_path / "train", tmp_path / "test"
    first, second = split(train_set, *parts, SplitOptions(test_identities=0.25))
    whole = ShardSet(train_set).manifest.counts
    assert (first.counts.identities, second.counts.identities) == (18, 6)
    assert crops(parts[0]) | crops(parts[1]) == crops(train_set)
    assert first.counts.inputs + second.counts.inputs == whole.inputs
    assert Counter(first.counts.rejected) + Counter(second.counts.rejected) == whole.rejected
    shards = ShardSet(parts[1])
    stock = webdataset.WebDataset([str(path) for path in shards.paths], shardshuffle=False)
    assert {each["__key__"]: int(each["cls"]) for each in stock} == dict(
        zip(shards.column("key"), shards.labels, strict=True)
    )
    assert verify(parts[1]) == second and overlap(*parts, tmp_path / "shared.csv") == []
    train(parts[0], tmp_path / "run", TrainOptions(net="tiny:net", max_steps=1))
    assert not any("training set" in note for note in evaluate(tmp_path / "run", parts[1], tmp_path / "report").notes)


def test_a_split_is_repeatable_and_replaces_nothing(train_set, test_set, tmp_path):
    cli("split", train_set, tmp_path / "a", tmp_path / "b")
    before = contents(tmp_path)
    cli("split", train_set, tmp_path / "a", tmp_path / "b")
    for arguments, message in (
        ((tmp_path / "a", tmp_path / "b", "--seed", 1), "input.seed was 0"),
        ((tmp_path / "b", tmp_path / "a"), "input.part was test"),
        ((tmp_path / "new", test_set), "holds shards of another build"),
        ((tmp_path / "new", tmp_path / "new/test"), "two separate folders"),
        ((tmp_path / "new", tmp_path / "other", "--test-identities", 0.01), "would put 0 of the 24 identities"),
    ):
        assert message in cli("split", train_set, *arguments, fails=True)
    assert contents(tmp_path) == before
    cli("split", train_set, tmp_path / "c", tmp_path / "d", "--seed", 1)
    assert crops(tmp_path / "d").keys() != crops(tmp_path / "b").keys()


@pytest.fixture(scope="module")
def renamed(photos, tmp_path_factory):
    """The test people, and three of the training people under other names: by their very photos, or saved again."""
    root = tmp_path_factory.mktemp("renamed")
    shutil.copytree(photos / "test", root / "others")
    tables = [(photos / f"bb_landmark/loose_landmark_{part}.csv").read_text() for part in ("test", "train")]
    for old, new in {"n000001": "=ann", "n000002": "bob", "n000003": "cy"}.items():
        shutil.copytree(photos / "train" / old, root / "others" / new)
        tables[0] += "".join(line.replace(old, new) + "\n" for line in tables[1].splitlines() if old in line)
    for path in (root / "others/cy").iterdir():
        path.write_bytes(path.read_bytes() + b"\0")
    (root / "others/landmarks.csv").write_text(tables[0])
    build(root / "others", root / "set", BuildOptions(format="folders", workers=1))
    return root / "set"


def test_shared_people_are_listed_shown_and_left_out_of_training(train_set, renamed, model, tmp_path):
    out = tmp_path / "shared.csv"
    assert "2 shared (2 by photos)" in cli("overlap", train_set, renamed, out)
    found = overlap(train_set, renamed, out, OverlapOptions(model=model, trust_code=True))
    assert {(each.identity, each.other_identity): each.reasons for each in found} == {
        ("n000001", "=ann"): ("photos", "likeness"),
        ("n000002", "bob"): ("photos", "likeness"),
        ("n000003", "cy"): ("likeness",),
    }
    assert {row["other_identity"] for row in csv.DictReader(out.open())} == {"'=ann", "bob", "cy"}
    assert Image.open(tmp_path / "shared.png").size == (10 * 98, 3 * 98)
    for name, data, left in (("a", train_set, 21), ("b", renamed, 10)):
        train(data, tmp_path / name, TrainOptions(net="tiny:net", batch_size=16, max_steps=1, exclude=out))
        assert len(load_model(tmp_path / name).card.identities) == left
    assert not any("training set" in note for note in evaluate(tmp_path / "a", renamed, tmp_path / "report").notes)
    assert "excluded was" in cli("train", "--data", train_set, "--out", tmp_path / "a", "--net", "tiny:net", fails=True)


def test_sets_of_one_name_share_people_by_name(train_set, test_set, photos, tmp_path):
    build(photos, tmp_path / "faces", BuildOptions(crop="face", workers=1))
    found = overlap(train_set, tmp_path / "faces", tmp_path / "shared.csv")
    assert len(found) == 24 and {each.reasons for each in found} == {("name", "photos")}
    arguments = ("--data", test_set, "--out", tmp_path / "run", "--exclude", tmp_path / "shared.csv")
    assert "names no identity of" in cli("train", *arguments, fails=True)
    for name in ("mine.csv", "theirs.png"):
        (tmp_path / name).write_text("mine")
        assert "is no output" in cli("overlap", train_set, test_set, (tmp_path / name).with_suffix(".csv"), fails=True)


NAMES = st.text("ab1=+-@',;é ", min_size=1, max_size=5).map(str.strip).filter(bool)


@given(st.lists(st.tuples(NAMES, NAMES, NAMES, NAMES), max_size=4))
def test_names_stay_text_in_the_list_and_come_back_whole(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "shared.csv"
    path.write_bytes(as_csv((*row, "photos", 1, None) for row in rows))
    assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(path.open(encoding="utf-8")) for cell in row)
    people = {pair for row in rows for pair in (row[:2], row[2:])}
    assert listed_identities(path, [*people, ("other", "cy")]) == people


@pytest.mark.parametrize(
    "text", ["ann\nbob\n", "People to leave out\n\nIdentity;Why\nann;x\n\nbob;y", "\r\nann\r\nbob"]
)
def test_a_plain_list_of_identities_will_do(tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    assert listed_identities(tmp_path / "list.txt", PEOPLE) == {("lab", "ann"), ("web", "bob")}


PEOPLE = [
    *(("lab", name) for name in ("ann", "007", "7", "08", "008", "009", "5", "José_Ruiz")),
    *(("web", name) for name in ("bob", "7")),
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("007", ["lab/007"]),
        ("9\n5.0", ["lab/009", "lab/5"]),
        ("dataset,identity\nLAB,7", ["lab/7"]),
        ("ANN\nJose\u0301_Ruiz\nsomeone else\n12", ["lab/José_Ruiz", "lab/ann"]),
        ("dataset,identity,other_dataset,other_identity\nelsewhere,7,web,bob", ["web/bob"]),
        ("dataset,identity\nlab,ann\nelsewhere,zed", ["lab/ann"]),
    ],
)
def test_exactly_the_listed_identities_are_found(tmp_path, text, expected):
    (tmp_path / "list.csv").write_text(text)
    assert sorted(map("/".join, listed_identities(tmp_path / "list.csv", PEOPLE))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8", "'8', which may mean '08' or '008'"),
        ("005", "'005', which may mean '5'"),
        ("ann\nJose Ruiz", "which may mean 'José_Ruiz'"),
        ("ann\nJosé_Riuz", "which may mean 'José_Ruiz'"),
        ("dataset,identity\nlab,ann\nwbe,bob", "'bob' of 'wbe'.* Write 'web'"),
        ("datset,identity\nlab,7", "'datset' names data sets"),
        ("ann\n1.23457E+15", "a number that it has rounded"),
        ("zed", "names no identity"),
    ],
)
def test_a_list_that_may_mean_someone_else_is_refused(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(OcularshardsError, match=message):
        listed_identities(tmp_path / "list.csv", PEOPLE)


def set_of(folder, shades):
    """Build a set of the data set lab, with a plain image of each shade for each identity."""
    for name, own in shades.items():
        (folder / "lab" / name).mkdir(parents=True)
        for shade in own:
            Image.new("L", (8, 8), shade).save(folder / "lab" / name / f"{shade}.png")
    build(folder / "lab", folder / "set", BuildOptions(format="eyes", workers=1))
    return folder / "set"


def test_identities_that_share_a_photo_stay_on_one_side(tmp_path):
    data = set_of(tmp_path, {f"p{at}{twin}": [at, 100 + 2 * at + twin] for at in range(12) for twin in (0, 1)})
    split(data, tmp_path / "train", tmp_path / "test", SplitOptions(test_identities=0.5))
    first, second = ({name[:-1] for name in ShardSet(tmp_path / part).column("identity")} for part in ("train", "test"))
    assert first.isdisjoint(second) and len(first | second) == 12


def test_sets_of_one_name_share_people_however_they_spell_them(tmp_path):
    first = set_of(tmp_path / "a", {"Zoë": [1], "ann": [2], "7": [3]})
    second = set_of(tmp_path / "b", {"Zoe\u0308": [4], "Ann": [5], "007": [6]})
    found = overlap(first, second, tmp_path / "shared.csv")
    assert {(each.identity, each.other_identity) for each in found} == {("Zoë", "Zoe\u0308"), ("ann", "Ann")}
    union = SetUnion.of([first, second])
    assert [union.identities[label][1] for label in union.labels] == ["7", "Zoë", "ann", "007", "ann", "Zoë"]


def test_numbers_that_a_spreadsheet_has_shortened_still_exclude(photos, tmp_path):
    table = photos / "bb_landmark/loose_landmark_test.csv"
    build(photos / "test", tmp_path / "set", BuildOptions(pattern=r"n(?P<identity>\d+)/", landmarks=table, workers=1))
    (tmp_path / "list.csv").write_text("dataset,identity\ndrawn vggface2,100\ndrawn vggface2,000101\ndrawn vggface2,7")
    options = ("--net", "tiny:net", "--batch-size", 8, "--max-steps", 0, "--exclude", tmp_path / "list.csv")
    output = cli("train", "--data", tmp_path / "set", "--out", tmp_path / "run", *options)
    assert len(load_model(tmp_path / "run").card.identities) == 8 and "not in the training data, such as '7'" in output
