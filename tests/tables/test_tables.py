"""Tables as users save them."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st
from support import HEADER

from bench.layouts.ms1m import record
from ocularshards import OcularshardsError
from ocularshards.sources import recordio, vggface2 as pose
from ocularshards.tables import names
from ocularshards.tables.labels import read_labels
from ocularshards.tables.landmarks import read_landmarks
from ocularshards.tables.pairs import read_pairs

styles = st.fixed_dictionaries(
    {
        "separator": st.sampled_from([",", ";", "\t", " ", ", ", "  "]),
        "ending": st.sampled_from(["\n", "\r\n", "\r"]),
        "above": st.sampled_from([[], ["My table", ""], ["Pair list 2024"], ["# a comment"], ["sep=;"]]),
        "gap": st.sampled_from([None, "", "blank cells"]),
        "bom": st.booleans(),
        "quoted": st.booleans(),
        "name": st.sampled_from([str, lambda name: name + ".JPG", lambda name: name.replace("/", "\\") + ".jpg"]),
    }
)


def write(path, rows, style):
    lines = [style["separator"].join(f'"{cell}"' if style["quoted"] else cell for cell in row) for row in rows]
    if style["gap"] is not None:
        lines.insert(2, style["gap"] and style["separator"] * (len(rows[0]) - 1))
    path.write_bytes(("\ufeff" * style["bom"] + style["ending"].join([*style["above"], *lines, ""])).encode())
    return path


@given(
    styles,
    st.lists(st.lists(st.integers(-9999, 99999), min_size=6, max_size=6), min_size=1, max_size=5),
    st.sampled_from([str, str.lower, None]),
)
def test_a_landmark_table_reads_the_same_however_it_is_saved(tmp_path_factory, style, numbers, case):
    comma = style["separator"] == ";"
    rows = [
        [style["name"](f"é{at}/1"), *(str(n / 100).replace(".", "," if comma else ".") for n in row)]
        for at, row in enumerate(numbers)
    ]
    header = [case(HEADER).split(",")] if case else []
    table = read_landmarks(write(tmp_path_factory.getbasetemp() / "table.csv", [*header, *rows], style)).to_pydict()
    assert table["source"] == [f"é{at}/1" for at in range(len(numbers))]
    np.testing.assert_allclose(
        [table[name] for name in HEADER.lower().split(",")[1:]], np.transpose(numbers) / 100, rtol=1e-6
    )


@given(
    styles,
    st.lists(st.booleans(), min_size=1, max_size=6),
    st.sampled_from(["plain", "header", "numbered", "mark first", "unmarked", "folds", "pandas"]),
)
def test_pairs_read_the_same_however_they_are_saved(tmp_path_factory, style, marks, form):
    pairs = [[style["name"](f"a/{at}"), style["name"](f"b/{at}"), str(int(mark))] for at, mark in enumerate(marks)]
    rows = {
        "plain": pairs,
        "header": [["img1", "img2", "label"], *pairs],
        "numbered": [[str(at), *row] for at, row in enumerate(pairs)],
        "mark first": [[row[2], *row[:2]] for row in pairs],
        "unmarked": [row[:2] for row in pairs],
        "folds": [["img1", "img2", "Fold", "is_same"], *([*row[:2], "1", row[2]] for row in pairs)],
        "pandas": [["index", "img1", "img2"], *([str(at), *row[:2]] for at, row in enumerate(pairs))],
    }[form]
    table = read_pairs(write(tmp_path_factory.getbasetemp() / "pairs.txt", rows, style)).to_pydict()
    assert table["second"] == [row[1] for row in pairs]
    assert table.get("genuine") == (None if form in ("unmarked", "pandas") else marks)


@given(styles)
def test_the_pose_list_reads_the_same_however_it_is_saved(tmp_path_factory, style):
    listed = [f"n{subject:06d}/{99 - at:04d}_01" for subject in (9, 3) for at in range(30)]
    table = pose.read_list(
        write(tmp_path_factory.getbasetemp() / "pose.txt", [[style["name"](name)] for name in listed], style)
    )
    assert table["source"].to_pylist() == listed
    assert table.slice(41, 1).select(["pose", "position"]).to_pylist() == [{"pose": "three-quarter", "position": 1}]


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (read_landmarks, b"", "NAME_ID,P1X"),
        (read_landmarks, b"a/1,1,2,3,4,5\n", "NAME_ID,P1X"),
        (read_landmarks, b"id,x1,x2,x3,y1,y2,y3\na/1,1,2,3,4,5,6\n", "NAME_ID,P1X"),
        (read_landmarks, HEADER.encode(), "no rows|NAME_ID"),
        (read_landmarks, f"{HEADER}\na/1,1,two,3,4,5,6\n".encode(), "P1Y holds 'two'"),
        (read_landmarks, f"{HEADER}\na/1,1,5,2,5,3,4,5,6\n".encode(), "line 2: 9 cells"),
        (read_landmarks, f'{HEADER}\na/1,"1,204.5",2,3,4,5,6\n'.encode(), "thousands"),
        (read_landmarks, HEADER.encode("utf-16"), "UTF-8"),
        (read_pairs, b"a/1 a/2 1\na/1 b/1 maybe\n", "marked 'maybe'"),
        (read_landmarks, b"a/1 7 1 2 3 4 5 6 7 8 9 10\n", "11 numbers after each name"),
        (read_landmarks, b"a/1 1 2 3 4 5 6 7 8 9 10 11 12\n", "12 numbers after each name"),
        (read_landmarks, b"name,file,p1x,p1y,p2x,p2y\nann,a/1,1,2,3,4\n", "either of 'name' and 'file'"),
        (read_pairs, b"a/1 a/2 1\na/1 b/1 -1\n", "marked '-1'"),
        (read_pairs, b"a/1 a/2 2\na/1 b/1 0\n", "marked '2'"),
        (read_pairs, b"a/1 1\na/2 1\nb/1 0\n", "3 lines. A pair takes two"),
        (read_pairs, b"a/1 1\na/2 0\n", "a/1 a/2 is marked 1 and 0"),
        (read_pairs, b"a/1 -1\nb/2 -1\n", "marked -1 and -1"),
        (read_pairs, b"a/1,a/2,\na/1,b/1,0\n", "marked ''"),
        (read_pairs, b"a1 a/2 1\na/1 b/1 0\n", "line 1"),
        (read_pairs, b"x,y2,kin,twin\na/1,a/2,1,0\n", "either of 'kin' and 'twin'"),
        (pose.read_list, "".join(f"n{at // 30 % 2:06d}/{at}_01\n" for at in range(90)).encode(), "two places"),
        (pose.read_list, "".join(f"n{at // 30:06d}/{at:04d}_01\n" for at in range(89, -1, -1)).encode(), "sorted"),
        (pose.read_list, b"n000001/0001_01.jpg\n", "1 lines in a row for n000001"),
        (pose.read_list, "".join(f"n{at // 30:06d}/{at:04d}_01.jpg\n" for at in range(90)).encode(), "sorted"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(tmp_path, reader, content, message):
    (tmp_path / "mine.csv").write_bytes(content)
    with pytest.raises(OcularshardsError, match=message) as error:
        reader(tmp_path / "mine.csv")
    assert "mine.csv" in str(error.value)


def test_a_users_parquet_table_may_have_extensions_and_whole_numbers(tmp_path):
    eyes = {name: [at] for at, name in enumerate(("p1x", "p1y", "p2x", "p2y"))}
    for written, read in (("a\\1.jpg", "a/1"), (7, "7")):
        pq.write_table(pa.table(eyes | {"source": [written]}), tmp_path / "t.parquet")
        assert read_landmarks(tmp_path / "t.parquet").select(["source", "p2y"]).to_pylist() == [
            {"source": read, "p2y": 3}
        ]


def test_a_ragged_row_far_down_a_table_loses_and_repeats_nothing(tmp_path):
    rows = [f"person/{at},1,2,3,4,5,6" for at in range(250_000)]
    rows[-9] += ",,"
    (tmp_path / "t.csv").write_text("\n".join([HEADER, "", *rows]))
    assert read_landmarks(tmp_path / "t.csv")["source"].to_pylist() == [row.split(",")[0] for row in rows]


def test_names_match_but_for_case_unicode_form_and_leading_folders_unless_that_is_ambiguous():
    sources = pa.chunked_array([["Jose\u0301/1", "ann/1", "bo/a", "bo/A"]])
    written = pa.chunked_array([["josé/1", "train/ANN/1", "BO/a", "bo/A", "cy/1"]])
    assert names.find(written, sources).to_pylist() == [0, 1, None, 3, None]


payloads = st.lists(st.sampled_from([recordio.MAGIC, b"a", b"four"]), max_size=8).map(b"".join)


@given(st.lists(st.tuples(st.lists(st.integers(0, 99_999), min_size=1, max_size=3), payloads), min_size=1, max_size=4))
def test_records_read_back_even_where_they_hold_the_magic_number(records):
    packed = [record(labels, payload) for labels, payload in records]
    file = io.BytesIO(b"".join(packed))
    for (labels, payload), offset in zip(records, np.cumsum([0, *map(len, packed)]), strict=False):
        assert recordio.read_record(file, offset) == recordio.ImageRecord(tuple(labels), payload)
    with pytest.raises(recordio.BadRecord):
        recordio.read_record(io.BytesIO(packed[0][:-5]), 0)


@pytest.mark.parametrize(
    ("written", "found"),
    [
        (["stranger/day1/3", "day1/3", "3"], [None, None, None]),
        (["/data/Ann/Day1/3.JPG", "bob/ann/day1/3"], [0, None]),
        (["bob/01.jpg.jpg", "bob/01.jpg", "ann/day1/3.jpg"], [2, 1, 0]),
        (["bob/01.jpg", "bob/01", "bob/a\\b"], [2, 1, 3]),
        (["bob\\a\\b.png"], [3]),
    ],
)
def test_a_name_matches_its_own_photo_and_never_another_persons(written, found):
    sources = pa.chunked_array([["ann/day1/3", "bob/01", "bob/01.jpg", "bob/a\\b"]])
    assert names.find(pa.chunked_array([written]), sources).to_pylist() == found


@given(st.lists(st.text("ab/", min_size=1, max_size=7), min_size=2, max_size=8, unique=True))
def test_a_matched_name_ends_with_the_whole_source(texts):
    sources, written = texts[::2], texts[1::2]
    found = names.find(pa.chunked_array([written]), pa.chunked_array([sources])).to_pylist()
    assert all(name.endswith(f"/{sources[at]}") for name, at in zip(written, found, strict=True) if at is not None)


def test_marks_may_be_any_spelling_of_a_number(tmp_path):
    (tmp_path / "pairs.txt").write_text(
        "".join(f"a/1;b/1;{mark}\n" for mark in ("1E+00", "0,00E+00", "1.000", "-0", "FALSE"))
    )
    assert read_pairs(tmp_path / "pairs.txt")["genuine"].to_pylist() == [True, False, True, False, False]


@given(st.integers(0, 5), st.integers(0, 2), st.sampled_from(",;\t "), st.sampled_from(["", "\n"]), st.booleans())
def test_a_stray_quote_is_refused_with_its_line_or_changes_nothing(tmp_path_factory, row, cell, separator, end, twice):
    rows = [[f"{at}.jpg", f"p{at}", "F"] for at in range(6)]
    lines = [["file", "identity", "sex"], *map(list, rows)]
    for at in {row + 1, 6} if twice else {row + 1}:
        lines[at][cell] = '"' + lines[at][cell]
    (path := tmp_path_factory.getbasetemp() / "quote.csv").write_text("\n".join(map(separator.join, lines)) + end)
    try:
        found = [list(each.values()) for each in read_labels(path).to_pylist()]
    except OcularshardsError as error:
        found = str(error)
    assert found == rows or f"line {row + 2}: a quote is opened" in found


def test_a_quoted_value_may_have_two_lines(tmp_path):
    (tmp_path / "t.csv").write_text('file,identity,note\n1.jpg,ann,"blurred,\nand dark"\n2.jpg,bob,\n')
    assert read_labels(tmp_path / "t.csv")["note"].to_pylist() == ["blurred,\nand dark", ""]


@pytest.mark.parametrize(
    "form",
    [
        "{name}\t17\t{points}",
        "{name} {points} 0.998",
        "{name} {points} 1",
        "NAME_ID class P1X P1Y P2X P2Y P3X P3Y P4X P4Y P5X P5Y\n{name} 17 {points}",
    ],
)
def test_landmarks_may_have_a_class_before_them_or_a_score_after(tmp_path, form):
    points = [10.5 + at for at in range(10)]
    written = ("\t" if "\t" in form else " ").join(map(str, points))
    (tmp_path / "t.txt").write_text(form.format(name="a/1.jpg", points=written))
    (row,) = read_landmarks(tmp_path / "t.txt").to_pylist()
    assert list(row.values()) == ["a/1", *points, "table"] and list(row)[1::9] == ["p1x", "p5y"]


@given(styles, st.sampled_from([2, 10, 30]), st.booleans())
def test_a_pair_may_take_two_lines(tmp_path_factory, style, count, numbered):
    marks = [1 + numbered * at for at in range(count)] + [0] * count
    rows = [[f"P{at}_{photo}.jpg", str(mark)] for at, mark in enumerate(marks) for photo in (1, 2)]
    pairs = read_pairs(write(tmp_path_factory.getbasetemp() / "pairs.txt", rows, style)).to_pydict()
    assert pairs["second"] == [f"P{at}_2.jpg" for at in range(2 * count)]
    assert pairs["genuine"] == [True] * count + [False] * count
    assert pairs.get("fold") == (sorted([*range(10)] * (count // 10)) * 2 or None)


@pytest.mark.parametrize(
    "text",
    [
        "My pairs,,\na/1,a/2,1\na/1,b/1,0",
        "Pair list 2024\n1 a/1 a/2\n0 a/1 b/1",
        "x,y2,\na/1,a/2,1\na/1,b/1,0",
        "img1,img2,label,same\n-,-,-,-\na/1,a/2,7,1\na/1,b/1,7,0",
        "first,who,second,whom,same\n1,ann,2,ann,1\n1,ann,3,bob,0",
        "```\na/1,a/2,1\na/1,b/1,0\n```",
    ],
)
def test_no_title_or_header_hides_the_marks(tmp_path, text):
    (tmp_path / "pairs.csv").write_text(text)
    assert read_pairs(tmp_path / "pairs.csv")["genuine"].to_pylist() == [True, False]
