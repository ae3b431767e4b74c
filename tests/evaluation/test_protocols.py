"""Accuracy over folds, .bin files, identification and groups, each against a plain computation."""

import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st
from support import cli, evaluate

from bench.layouts import ms1m
from ocularshards import BuildOptions, EvaluateOptions, OcularshardsError, ShardSet, build
from ocularshards.evaluation import identification as gallery_search
from ocularshards.evaluation.groups import Grouping
from ocularshards.evaluation.protocols import gallery
from ocularshards.evaluation.protocols.pairs import listed_pairs
from ocularshards.evaluation.statistics import fold_accuracies
from ocularshards.inference.descriptors import write_descriptors
from ocularshards.sources.pair_file import read_pair_pickle
from ocularshards.tables.pairs import read_pairs

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")


def described(folder, path, noise=1.0):
    """Random descriptors that tell identities apart in part. Returns those of each face's eyes, at unit length."""
    shards, rng = ShardSet(folder), np.random.default_rng(0)
    values = rng.normal(size=(shards.labels.max() + 1, 8))[shards.labels] + noise * rng.normal(size=(len(shards), 8))
    write_descriptors(path, [(shards.index("source", "side"), values.astype(np.float32))])
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).reshape(-1, 16)


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans(), st.integers(0, 2)), min_size=4, max_size=40))
def test_each_fold_is_scored_at_the_best_threshold_of_the_others(rows):
    scores, genuine, folds = map(np.array, zip(*rows, strict=True))
    if len(set(folds)) < 2:
        return
    for fold, found in zip(np.unique(folds), fold_accuracies(scores.astype(np.float32), genuine, folds), strict=True):
        own, levels = folds == fold, np.unique(scores[folds != fold])
        thresholds = [-np.inf, *(levels[1:] + levels[:-1]) / 2, np.inf]
        best = max(thresholds, key=lambda threshold: np.sum((scores[~own] >= threshold) == genuine[~own]))
        assert found == pytest.approx(100 * np.mean((scores[own] >= best) == genuine[own]))


@given(st.sampled_from(["\t", " ", ",", ";", "   "]), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans())
def test_lfws_list_may_be_saved_in_any_usual_way(tmp_path_factory, separator, newline, padded):
    rows = [[2, 1], ["Ann_O'Hara", 1, 14], ["Ann_O'Hara", 2, "Bob-Lee", 1], ["Cy", 3, 4], ["Cy", 1, "Di", 530]]
    lines = [separator.join(map(str, row + [""] * (4 - len(row)) * padded)) for row in rows]
    (path := tmp_path_factory.getbasetemp() / "pairs.txt").write_bytes(newline.join(["My pairs", *lines]).encode())
    pairs = read_pairs(path).to_pydict()
    assert pairs["second"] == ["Ann_O'Hara/Ann_O'Hara_0014", "Bob-Lee/Bob-Lee_0001", "Cy/Cy_0004", "Di/Di_0530"]
    assert (pairs["genuine"], pairs["fold"]) == ([True, False, True, False], [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 1\nAnn 1 2\nAnn 1 Bob 2\nCy 1 2", "has 3 pairs, and its first line promises 4"),
        ("Ann 1 2\nAnn 1 Bob 2\nCy 1", "line 3: 'Cy 1' is not"),
        ("a/1 a/2 0 1\na/1 b/2 1 0", "several numbers after the names"),
        (",Fold ID,same,a,b\n0,1,1,a/1,a/2\n1,,0,a/1,b/2", "the pair a/1 b/2 is in no fold"),
        ("first,second,same,fold\na/1,a/2,1,1\na/1,b/2,0,", "the pair a/1 b/2 is in no fold"),
    ],
)
def test_a_broken_list_with_folds_is_refused(tmp_path, text, message):
    (tmp_path / "pairs.txt").write_text(text)
    with pytest.raises(OcularshardsError, match=message):
        read_pairs(tmp_path / "pairs.txt")


def test_pairs_in_folds_give_an_accuracy_and_dropped_photos_are_named(test_set, tmp_path):
    faces, names = described(test_set, tmp_path / "d.parquet"), ShardSet(test_set).column("source")[::2]
    first, second = np.triu_indices(len(names), 1)
    genuine, folds = np.array([names[a][:7] == names[b][:7] for a, b in zip(first, second, strict=True)]), first % 4
    dropped = pq.read_table(test_set / "faces.parquet", filters=[("status", "=", "too_small")])["source"][0].as_py()
    lines = [f"{fold};{names[a]}.jpg;{names[b]}.jpg" for a, b, fold in zip(first, second, folds, strict=True)]
    (pairs := tmp_path / "pairs.csv").write_text("\n".join(["Fold;A;B", *lines, f"0;{dropped};{names[0]}"]))
    found = evaluate(
        tmp_path / "d.parquet", test_set, tmp_path / "report", EvaluateOptions(protocol=pairs, resamples=0)
    )
    expected = fold_accuracies(np.float32((faces[first] * faces[second]).sum(1)), genuine, folds)
    assert (found.results[0]["accuracy"], found.results[0]["accuracy_std"]) == pytest.approx(
        (np.mean(expected), np.std(expected))
    )
    assert f"1 too_small (such as {dropped}; build with --keep-all" in " ".join(found.notes)
    assert "accuracy" in found.tables[0].header


PICKLES = {
    "protocol 2": lambda images, marks: pickle.dumps((images, marks), 2),
    "protocol 5": lambda images, marks: pickle.dumps([images, marks], 5),
    "arrays": lambda images, marks: pickle.dumps(
        ([np.frombuffer(each, np.uint8) for each in images], np.array(marks)), 4
    ),
    "scalars": lambda images, marks: pickle.dumps(
        ([np.frombuffer(each, np.uint8) for each in images], list(np.array(marks))), 5
    ),
    "Python 2": lambda images, marks: (
        b"\x80\x02]("
        + b"".join(b"T" + len(each).to_bytes(4, "little") + each for each in images)
        + b"e]("
        + b"".join(b"\x88" if mark else b"\x89" for mark in marks)
        + b"e\x86."
    ),
}


@given(
    st.lists(st.tuples(st.binary(min_size=1), st.binary(min_size=1), st.booleans()), min_size=1),
    st.sampled_from(list(PICKLES)),
)
def test_a_bin_file_is_read_however_it_was_pickled(tmp_path_factory, pairs, kind):
    images, marks = [image for pair in pairs for image in pair[:2]], [pair[2] for pair in pairs]
    (path := tmp_path_factory.getbasetemp() / "pairs.bin").write_bytes(PICKLES[kind](images, marks))
    assert read_pair_pickle(path) == (images, marks)


@pytest.mark.parametrize("kind", ["i1", "<i8", ">i4", "f4", "f8"])
@pytest.mark.parametrize("form", [np.asarray, list, np.ndarray.tolist])
def test_a_bin_files_marks_are_0_or_1_in_any_type(tmp_path, kind, form):
    (path := tmp_path / "pairs.bin").write_bytes(pickle.dumps(([b"a"] * 4, form(np.array([1, 0], kind)))))
    assert read_pair_pickle(path)[1] == [True, False]
    for mark in (-1, 2):
        path.write_bytes(pickle.dumps(([b"a"] * 4, form(np.array([1, mark], kind))), 2))
        with pytest.raises(OcularshardsError, match=f"pair 1 is marked {mark}"):
            read_pair_pickle(path)


def test_marks_that_are_the_wrong_way_round_are_refused(test_set, tmp_path):
    first, second, *_, last = ShardSet(test_set).column("source")[::2]
    (tmp_path / "pairs.csv").write_text(f"a,b,differ\n{first},{second},0\n{first},{last},1")
    with pytest.raises(OcularshardsError, match="Mark 1 for one person"):
        listed_pairs(ShardSet(test_set), tmp_path / "pairs.csv")


def test_na_is_a_group_and_faces_in_no_group_are_counted(photos, tmp_path):
    files = sorted((photos / "test").glob("*/*"))[:6]
    regions = ["NA", "NA", "EU", "\uff45\uff55", "", ""]
    rows = [f"{file.parent.name}/{file.name},{at // 2},{regions[at]}" for at, file in enumerate(files)]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["file,identity,region", *rows]))
    table = photos / "bb_landmark/loose_landmark_test.csv"
    build(photos / "test", tmp_path / "set", BuildOptions(labels=labels, landmarks=table, keep_all=True, workers=1))
    described(tmp_path / "set", tmp_path / "d.parquet")
    options = EvaluateOptions(by="region", resamples=0)
    _, *groups = evaluate(tmp_path / "d.parquet", tmp_path / "set", tmp_path / "report", options).results
    assert [(row["group"], row["genuine"]) for row in groups] == [("EU", 1), ("NA", 1)]
    assert Grouping(ShardSet(tmp_path / "set"), options).notes == ["2 of 6 faces have no region, and are in no group."]


def test_a_bin_file_runs_nothing_and_a_broken_one_is_refused(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    whole = pickle.dumps(([b"a", b"b"], [True]))
    for content in (pickle.dumps(([Call(), b""], [True])), whole[:-5], pickle.dumps(([b"a"], [True])), b"text"):
        (tmp_path / "bad.bin").write_bytes(content)
        assert "no .bin file of pairs" in cli("build", tmp_path / "bad.bin", tmp_path / "set", fails=True)
    assert list(tmp_path.iterdir()) == [tmp_path / "bad.bin"]


def test_a_bin_file_is_a_set_with_its_own_ten_folds(tmp_path):
    albums, images = ms1m.aligned_photos(10, 3), []
    for number, album in enumerate(albums):
        images += [album[0], album[1], album[1], album[2], album[0], albums[number - 1][2]]
    (tmp_path / "mini.bin").write_bytes(pickle.dumps((images, [True, True, False] * 10)))
    manifest = build(tmp_path / "mini.bin", folder := tmp_path / "set", BuildOptions(crop="aligned", workers=1))
    assert (manifest.dataset, manifest.counts.crops, manifest.counts.identities) == ("mini", 30, 10)
    shards = ShardSet(folder)
    write_descriptors(
        tmp_path / "d.parquet", [(shards.index("source", "side"), np.eye(10, dtype=np.float32)[shards.labels])]
    )
    row = evaluate(tmp_path / "d.parquet", folder, tmp_path / "report").results[0]
    assert (row["genuine"], row["impostor"], row["accuracy"], row["accuracy_std"]) == (20, 10, 100, 0)
    for protocol in ("all-pairs", "identification"):
        cli(
            "evaluate",
            tmp_path / "d.parquet",
            "--data",
            folder,
            "--out",
            tmp_path / "no",
            "--protocol",
            protocol,
            fails=True,
        )
    assert "cannot be trained on" in cli("train", "--data", folder, "--out", tmp_path / "run", fails=True)


def plain_search(faces, labels, enrolled):
    """For each probe: the rank of its identity or 0, that identity's score, and the best score of the others."""
    for probe in np.flatnonzero(~enrolled):
        scores = {label: (faces[enrolled & (labels == label)] @ faces[probe]).max() for label in set(labels[enrolled])}
        own = scores.pop(labels[probe], None)
        yield 0 if own is None else 1 + sum(score >= own for score in scores.values()), own or 0, max(scores.values())


@pytest.mark.parametrize("chunk", [2, 3, 4096])
@pytest.mark.parametrize("listed", [False, True])
def test_identification_agrees_with_a_plain_search(train_set, tmp_path, monkeypatch, chunk, listed):
    monkeypatch.setattr(gallery_search, "_CHUNK", chunk)
    faces, shards = described(train_set, tmp_path / "d.parquet"), ShardSet(train_set)
    labels, names = shards.labels[::2], shards.column("source")[::2]
    place = np.arange(len(labels)) - np.searchsorted(labels, labels)
    enrolled = (place < 3) & (labels % 2 == 0) if listed else place == 0
    (tmp_path / "gallery.csv").write_text(
        "Gallery\nfile;note\n" + "".join(f"{name}.JPG;x\n" for name in names[enrolled])
    )
    options = EvaluateOptions(protocol="Identification", gallery=tmp_path / "gallery.csv" if listed else None)
    (row,) = evaluate(tmp_path / "d.parquet", train_set, tmp_path / "report", options).results
    ranks, own, others = map(np.array, zip(*plain_search(faces, labels, enrolled), strict=True))
    mated = ranks > 0
    assert row["cmc"] == pytest.approx([100 * np.mean(ranks[mated] <= rank) for rank in range(1, 13 if listed else 21)])
    assert (row["rank1"], row["rank5"], row["nonmated_probes"]) == (row["cmc"][0], row["cmc"][4], sum(~mated))
    assert row["rank1_interval"][0] < row["rank1"] < row["rank1_interval"][1] < 100
    if listed:
        threshold = np.sort(others[~mated])[::-1][sum(~mated) // 10]
        assert row["fnir_at_1e-1"] == pytest.approx(100 * np.mean((ranks[mated] > 1) | (own[mated] <= threshold)))
    assert (tmp_path / "report/figures/cmc.pdf").exists() and "rank 5" in (tmp_path / "report/results.md").read_text()


def test_equal_descriptors_identify_no_one(test_set, tmp_path):
    keys = ShardSet(test_set).index("source", "side")
    # A file of one value throughout is refused, so the eyes differ.
    values = np.where(np.array(keys["side"]) == "left", np.float32(0.37), np.float32(0.5))
    write_descriptors(tmp_path / "d.parquet", [(keys, values[:, None].repeat(300, axis=1))])
    (row,) = evaluate(
        tmp_path / "d.parquet", test_set, tmp_path / "out", EvaluateOptions(protocol="identification")
    ).results
    assert row["cmc"] == [0] * 9 + [100]


@pytest.fixture(scope="module")
def gallery_and_probes(photos, tmp_path_factory):
    """Folders like gallery/ann beside probe/ann, with a sex in each file's name."""
    root = tmp_path_factory.mktemp("identification")
    header, *lines = (photos / "bb_landmark/loose_landmark_train.csv").read_text().replace('"', "").splitlines()
    for at, line in enumerate(lines):
        name, _, points = line.partition(",")
        sex = ("female", "Male", "Female")[int(name[1:7]) % 3]
        new = f"{'gallery' if name[8:12] < '0003' else 'probe'}/{name}_{sex}"
        (root / "photos" / new).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / "train" / f"{name}.jpg", root / "photos" / f"{new}.jpg")
        lines[at] = f"{new},{points}"
    (root / "photos/landmarks.csv").write_text("\n".join([header, *lines]))
    pattern = r"/(?P<identity>\w+)/.*_(?P<sex>\w+)\.jpg"
    build(root / "photos", root / "set", BuildOptions(pattern=pattern, keep_all=True, workers=1))
    return root / "set"


def test_a_gallery_may_be_a_folder_of_the_source(gallery_and_probes, model, tmp_path):
    common = ("evaluate", model, "--data", gallery_and_probes, "--out", tmp_path, "--gallery")
    assert "288 probes of enrolled people and 0 of others, against 48 faces of 24" in " ".join(
        cli(*common, "gallery/").split()
    )
    assert "neither a file nor a folder" in cli(*common, "enrolled", fails=True)


def test_each_group_has_its_own_eer_and_its_rates_at_the_common_threshold(gallery_and_probes, tmp_path):
    faces, shards = described(gallery_and_probes, tmp_path / "d.parquet"), ShardSet(gallery_and_probes)
    options = EvaluateOptions(by="SEX", resamples=50)
    whole, *groups = evaluate(tmp_path / "d.parquet", gallery_and_probes, tmp_path / "report", options).results
    first, second = np.triu_indices(len(faces), 1)
    labels, is_male = shards.labels[::2], shards.column("sex")[::2] == "Male"
    scores, genuine = (faces[first] * faces[second]).sum(1) / 2, labels[first] == labels[second]
    threshold = np.sort(scores[~genuine])[::-1][sum(~genuine) // 1000]
    assert [row["group"].lower() for row in groups] == ["female", "male"] and "group" not in whole
    for row, members in zip(groups, (~is_male, is_male), strict=True):
        own = members[first] & members[second]
        rates = [np.mean(scores[own & ~genuine] > threshold), np.mean(scores[own & genuine] <= threshold)]
        assert [row["fmr"], row["fnmr"]] == pytest.approx(100 * np.array(rates))
        assert row["threshold"] == pytest.approx(threshold, abs=1e-6) and row["impostor"] == sum(own & ~genuine)
        assert row["eer_interval"][0] < row["eer"] < row["eer_interval"][1]
    assert (figure := tmp_path / "report/figures/groups.pdf").exists()
    evaluate(tmp_path / "d.parquet", gallery_and_probes, tmp_path / "report", EvaluateOptions(resamples=0))
    assert not figure.exists()
    arguments = (tmp_path / "d.parquet", "--data", gallery_and_probes, "--out", tmp_path / "report", "--by", "age")
    assert "has no attribute 'age'. It has sex." in cli("evaluate", *arguments, fails=True)


def test_descriptors_of_whole_faces_are_scored_beside_those_of_eyes(test_set, model, tmp_path):
    shards, rng = ShardSet(test_set), np.random.default_rng(0)
    faces = np.float32(rng.normal(size=(len(shards) // 2, 8)) + np.eye(10)[shards.labels[::2], :8] * 3)
    keys = pa.table({"source": shards.column("source")[::2], "side": ["face"] * len(faces)})
    write_descriptors(tmp_path / "faces.parquet", [(keys, faces)])
    write_descriptors(tmp_path / "twice.parquet", [(shards.index("source", "side"), faces.repeat(2, axis=0))])
    runs = [tmp_path / "faces.parquet", tmp_path / "twice.parquet", model]
    rows = evaluate(runs, test_set, tmp_path / "report", EvaluateOptions(resamples=0, calibrate=False)).results
    assert rows[0]["eer"] == rows[1]["eer"] and len({row["impostor"] for row in rows}) == 1


@pytest.mark.parametrize("text", [",file\n0,0\n1,6", "0;0.jpg\n1;6.jpg", "0\n6"])
def test_a_gallerys_row_numbers_are_not_taken_for_photos_that_are_named_by_numbers(tmp_path, text):
    (tmp_path / "gallery.csv").write_text(text)
    names = gallery._read_names(tmp_path / "gallery.csv", pa.chunked_array([list("0123456")]))
    assert [name.partition(".")[0] for name in names.to_pylist()] == ["0", "6"]
