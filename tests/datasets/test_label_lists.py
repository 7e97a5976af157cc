"""Lists of path and label, as people save them."""

import csv
import os

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from tf_flowext._src.datasets import label_lists, lists

PATHS = ["a/1.jpg", "Ann Lée/2.jpg", "b/3"]
POINTS = "1 2 3 4 5 6 7 8 9 10.5"
NAMED = ",".join(
    f"{part}_{axis}" for part in ("eye", "other", "nose", "lip", "end") for axis in "xy"
)


@pytest.fixture
def read(tmp_path):
    for path in PATHS:
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).touch()

    def read(text, name="list.txt"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return label_lists.read(str(tmp_path / name))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "a/1.jpg 10\nAnn Lée/2.jpg 9\nb/3 10",
        "\ufeffa/1.jpg,10\r\nAnn Lée/2.jpg,9\r\nb/3,10\r\n,\r\n",
        "a/1.jpg\t10\rAnn Lée/2.jpg\t9\rb/3\t10\r",
        'Our faces\n\n# by hand\n"Image" ; "Person ID"\n"a/1.jpg" ; 10.0\nAnn Lée/2.jpg;9.0\nb/3;10;;',
        "sep=,\nlabel,path\n10,a\\1.jpg\n9,Ann Lée\\2.jpg\n10,b\\3",
        ",file,id,class_name,label,note\n0,a/1.jpg,0,x,10\n1,Ann Lée/2.jpg,1,y,9,old\n2,b/3,2,x,10",
        "bild|wer\na/1.jpg|10\nAnn Lée/2.jpg|9\nb/3|10",
        "0\t10.000000\ta/1.jpg\n1\t9.000000\tAnn Lée/2.jpg\n2\t10.000000\tb/3",
    ],
    ids=range(8),
)
def test_one_list_in_many_forms(read, tmp_path, text):
    source = read(text, "train.lst")
    assert [os.path.relpath(source.describe(i), tmp_path) for i in range(3)] == PATHS
    assert source.labels.tolist() == [1, 0, 1] and source.names == ["9", "10"]
    assert source.landmarks is None


def test_names_are_sorted_and_a_missing_first_image_is_no_heading(read):
    source = read('b/gone,Zoe\na/1.jpg,"Lée, Ann"\nb/3,"Le\u0301e, Ann"\nb/3,007\nb/3,7')
    assert source.names == ["007", "7", "Lée, Ann", "Zoe"]
    assert source.labels.tolist() == [3, 2, 2, 0, 1]
    assert source.fault(0) == "No such file or directory"


@pytest.mark.parametrize(
    "text",
    [
        f"Ann Lée/2.jpg 4 {POINTS}",
        f"a/1.jpg;4;{POINTS.replace(' ', ';').replace('.', ',')}",
        f"index,path,{NAMED},score,label\n0,a/1.jpg,{POINTS.replace(' ', ',')},0.9,4",
        "path label x1 x2 x3 x4 x5 y1 y2 y3 y4 y5\na/1.jpg 4 1 3 5 7 9 2 4 6 8 10.5",
        "y5 x5 y4 x4 y3 x3 y2 x2 y1 x1 label path\n10.5 9 8 7 6 5 4 3 2 1 4 a/1.jpg",
        f"path label {' '.join(f'lm{i}' for i in range(10))}\na/1.jpg 4 {POINTS}",
    ],
    ids=range(6),
)
def test_landmarks(read, text):
    source = read(text)
    assert source.landmarks.tolist() == [[[1, 2], [3, 4], [5, 6], [7, 8], [9, 10.5]]]
    assert source.names == ["4"]


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("", "is not a list of images: .* it is empty"),
        ("a,b\n1,2", r"is not a list of images: .* line 1 has \['a', 'b'\]"),
        ("a/1.jpg 1".encode("utf-16"), "is not text in UTF-8"),
        ("a/1.jpg,Lée".encode("cp1252"), "is not text in UTF-8"),
        ("x" * 70_000, "line 1: past the limit of 65,536 characters"),
        ("a/1.jpg\nb/3", "line 1: expected a path, a label"),
        ("a/1.jpg,1,2", "line 1: .* add a first line that names them all"),
        ("a/1.jpg,1\n\nb/3,", "line 3: expected 2 fields, got 1"),
        ("a/1.jpg 1\na/1.jpg Ann Lée", "line 2: expected 2 fields, got 3"),
        ('a/1.jpg,1\nb/3,"Ann', "line 2: a quote is misplaced"),
        ("a/1.jpg,1.23457E+15", "line 1: the label .* rounded by a spreadsheet"),
        ("a/1.jpg,1\nb/3,#N/A", "line 2: the label #N/A marks a missing value"),
        ("a/1.jpg,1\nTotal,1", "line 2: this is a row of totals"),
        (f"path,label,{NAMED.replace('end', 'eye2')}\na/1.jpg,1", "line 1: .* in that order, got"),
        ("c/1.jpg,1", "none of its 1 images exists, such as .*c/1.jpg on line 1"),
        (f"a/1.jpg 1 {POINTS}\nb/3 1", "line 2: expected 12 fields, got 2"),
        (f"a/1.jpg 1 {POINTS}px", "line 1: .* must be a number, got '10.5px'"),
        (f"a/1.jpg 1 {POINTS}\nb/3 1" + " -1" * 10, "line 2: the landmarks must be finite and not"),
        ("a/1.jpg;1" + ";1,234" * 10, "line 1: the comma in 1,234 may mark thousands"),
    ],
    ids=range(19),
)
def test_a_fault_names_the_file_and_the_line(read, text, complaint):
    with pytest.raises((ValueError, FileNotFoundError), match=f"list.txt.*{complaint}"):
        read(text)


_FIELDS = st.text("ab é,;\"'/.", min_size=1).map(str.strip).filter(bool)


@hypothesis.given(
    st.lists(st.tuples(_FIELDS, _FIELDS).map(list), min_size=1), st.sampled_from(",;\t| ")
)
def test_rows_are_what_a_csv_writer_was_given(tmp_path_factory, table, delimiter):
    path = tmp_path_factory.getbasetemp() / "rows.csv"
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(table)
    assert list(lists.rows(path)) == list(enumerate(table, 1))


def test_a_mutated_list_is_read_or_refused_by_name(read, thorough):
    random, refused = np.random.default_rng(0), []
    sound = [
        f"path,label,{NAMED}\n" + f"a/1.jpg,Bo,{POINTS}\n".replace(" ", ",") * 3,
        "b/3 1\n" * 9,
    ]
    for _ in range(10_000 if thorough else 400):
        data = bytearray(sound[random.integers(2)].encode())
        for at in random.integers(len(data), size=2):
            data[at : at + random.integers(9)] = [random.choice(list(b'\n,;" \t\\e9\0\xff#/'))]
        try:
            source = read(bytes(data))
        except (ValueError, FileNotFoundError) as error:
            refused.append(str(error))
            continue
        assert set(source.labels) == set(range(len(source.names)))
        assert source.landmarks is None or source.landmarks.shape == (len(source.labels), 5, 2)
    assert refused and all("list.txt" in message for message in refused)
