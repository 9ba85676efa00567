import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.builtin import data_files
from pairing.builtin.data_files import Question, read_corpus, read_questions
from pairing.errors import UsageError

HEADER = ["id", "context", "question", "answer0", "answer1", "answer2", "label"]
ROWS = [["a", 'Rain; "lots", of it.', "Wet?", "yes", "no", "maybe", "0"], ["b", "Sun.", "Dry?", "no", "2", "yes", "2"]]
QUESTIONS = [
    Question('Rain; "lots", of it.\nQuestion: Wet?\nAnswer:', ("yes", "no", "maybe"), 0),
    Question("Sun.\nQuestion: Dry?\nAnswer:", ("no", "2", "yes"), 2),
]


def save(folder, rows, name="questions.csv", encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    (folder / name).write_bytes(text.getvalue().encode(encoding))
    return folder / name


@given(
    delimiter=st.sampled_from(",;\t"),
    lineterminator=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    case=st.sampled_from([str, str.upper, str.title]),
    title=st.sampled_from([[], [["Quiz, round one"], []]]),
    gap=st.sampled_from([[], [[]], [[""] * 7]]),
)
def test_a_spreadsheets_file_reads_like_a_clean_one(tmp_path_factory, case, title, gap, **how):
    rows = [*title, map(case, HEADER), ROWS[0], *gap, ROWS[1], *gap]
    assert read_questions(save(tmp_path_factory.mktemp("csv"), rows, **how)) == QUESTIONS


def test_json_lines_and_other_columns_give_the_same_questions(tmp_path):
    names = ["id", "Story", "Q", "A", "B", "C", "Gold"]
    path = tmp_path / "questions.jsonl"
    path.write_text("\n\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in ROWS))
    assert read_questions(path, "context=story,question=q,answers=a+b+c,label=gold") == QUESTIONS


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (["c", "x", "q", "1", "2", "3", "7"], "line 5: label is '7'; use 0 to 2"),
        (["c", "x", "q", "1", "", "3", "0"], "line 5: answer1 is empty"),
        (["c", "x", "q"], "line 5: 3 cells"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, said):
    two_lines = ["a", "one\ntwo", *ROWS[0][2:]]
    with pytest.raises(UsageError, match=said):
        read_questions(save(tmp_path, [HEADER, two_lines, [], row]))


def test_a_missing_column_is_named(tmp_path):
    with pytest.raises(UsageError, match="no column named label"):
        read_questions(save(tmp_path, [row[:-1] for row in [HEADER, *ROWS]]))


def test_text_and_json_lines_give_the_same_corpus(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo\r\n")
    (tmp_path / "a.JSONL").write_text('{"text": "one"}\n\n{"Text": "two", "id": 2}\n')
    assert read_corpus(tmp_path / "a.txt") == read_corpus(tmp_path / "a.JSONL") == "one\n\ntwo"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'{"text": "a"}\n{"body": "b"}', "line 2: no text field"),
        (b"[" * 100_000, "line 1: expected one JSON object"),
        (b"\xff\xfe", "not UTF-8"),
        (b" \n", "is empty"),
        (b"x" * (2 << 20), "over the limit of 1 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_corpus_is_explained(tmp_path, monkeypatch, content, said):
    monkeypatch.setattr(data_files, "MAX_FILE_BYTES", 1 << 20)
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=said):
        read_corpus(tmp_path / "a.jsonl")


@pytest.mark.parametrize("label", ["2", "2.0", "2,00", "2E+00", "2.00e0", "2,00E+00", "+2", "02", "C"])
def test_a_label_is_read_as_a_spreadsheet_writes_it(tmp_path, label):
    assert read_questions(save(tmp_path, [HEADER, [*ROWS[1][:-1], label]])) == QUESTIONS[1:]


@pytest.mark.parametrize("label", ["1.5", "1E-01", "nan", "inf"])
def test_a_label_that_is_no_whole_number_is_refused(tmp_path, label):
    with pytest.raises(UsageError, match="use 0 to 2"):
        read_questions(save(tmp_path, [HEADER, [*ROWS[1][:-1], label]]))


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_comma_in_a_columns_name_is_no_delimiter(tmp_path, delimiter):
    rows = [[*HEADER, "notes, misc"], *([*row, "x"] for row in ROWS)]
    assert read_questions(save(tmp_path, rows, delimiter=delimiter)) == QUESTIONS
