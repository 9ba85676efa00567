"""Reads training text, and multiple-choice questions from CSV or JSON Lines, as people and spreadsheets save them."""

import csv
import io
import json
import random
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pairing.errors import UsageError, file_errors

MAX_FILE_BYTES = 256 << 20


def read_text(path: Path) -> str:
    with file_errors(str(path)):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB; use a slice of it")
        text = path.read_text(encoding="utf-8-sig")
    if not text.strip():
        raise UsageError(f"{path} is empty")
    return text


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def json_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record with its line number, and its keys in lower case."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UsageError(f"{path}, line {number}: expected one JSON object on each line")
        yield number, {key.strip().lower(): value for key, value in record.items()}


def read_corpus(path: Path) -> str:
    if not is_json_lines(path):
        return read_text(path).strip()
    documents = []
    for number, record in json_records(path):
        if not isinstance(text := record.get("text"), str):
            raise UsageError(f"{path}, line {number}: no text field that holds a string")
        documents.append(text)
    if not (corpus := "\n\n".join(documents).strip()):
        raise UsageError(f"{path}: every text field is empty")
    return corpus


def made_up_corpus(seed: int) -> str:
    """Made-up words, each followed by one of a few others, so that there is something to learn."""
    rng = random.Random(seed)
    syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(200)]
    followers = {word: rng.sample(words, 4) for word in words}
    text = [words[0]]
    for _ in range(50_000):
        text.append(rng.choice(followers[text[-1]]))
    return " ".join(text)


_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 20
_LONGEST_SNIFFED = 1024


@dataclass(frozen=True)
class Question:
    prompt: str
    answers: tuple[str, ...]
    label: int


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


@dataclass(frozen=True)
class Columns:
    """Column names, without case, spaces or underscores. No `answers` means answer0, answer1 and so on."""

    context: str | None = None
    question: str = "question"
    answers: tuple[str, ...] = ()
    label: str = "label"

    @classmethod
    def parse(cls, option: str | None) -> "Columns":
        columns = cls()
        for item in filter(str.strip, (option or "").split(",")):
            match [_plain(part) for part in item.split("=")]:
                case ["answers", names] if "+" in names:
                    columns = replace(columns, answers=tuple(names.split("+")))
                case ["context" | "question" | "label" as field, name] if name:
                    columns = replace(columns, **{field: name})  # type: ignore[arg-type]
                case _:
                    raise UsageError(f"--columns {item}: use context=NAME, question=NAME, answers=A+B+C or label=NAME")
        return columns

    def answers_among(self, names: Collection[str]) -> tuple[str, ...]:
        numbered = (name for name in names if re.fullmatch(r"answer[0-9]+", name))
        return self.answers or tuple(sorted(numbered, key=lambda name: int(name.removeprefix("answer"))))

    def missing_from(self, names: Collection[str]) -> list[str]:
        answers = self.answers_among(names)
        wanted = [self.context, self.question, *(answers if answers[1:] else ("answer0", "answer1")), self.label]
        return [name for name in wanted if name and name not in names]


def _csv_rows(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything, with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: {error}; check its quotation marks") from error


def _delimiter_of(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_DELIMITERS, key=line.count, reverse=True)  # A name may hold a comma.
    try:
        return sniffer.sniff(line[:_LONGEST_SNIFFED], _DELIMITERS).delimiter
    except csv.Error:  # It has only one cell.
        return ","


def _csv_records(path: Path, columns: Columns) -> Iterator[tuple[int, Mapping[str, object]]]:
    text = read_text(path)
    # Titles may stand above the header, which is the line that names the most of the wanted columns.
    candidates = []
    numbered = enumerate(io.StringIO(text), start=1)
    lines = ((number, line) for number, line in numbered if line.strip(_DELIMITERS + " \n"))
    for number, words in islice(lines, _HEADER_SEARCH_ROWS):
        delimiter = _delimiter_of(words)
        names = [_plain(cell) for _, row in _csv_rows(path, words, delimiter, strict=False) for cell in row]
        candidates.append((len(columns.missing_from(names)), number, delimiter, names))
    if not candidates:
        return
    num_missing, header_line, delimiter, header = min(candidates)
    if num_missing:
        missing = ", ".join(columns.missing_from(header))
        raise UsageError(f"{path}: no column named {missing}; name the file's own with --columns")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UsageError(f"{path}, line {header_line}: two columns are named {repeated[0]}")
    width = max(index for index, name in enumerate(header) if name) + 1
    for line, row in _csv_rows(path, text, delimiter, strict=True):
        if line <= header_line or [_plain(cell) for cell in row] == header:
            continue
        if len(row) < width or any(cell.strip() for cell in row[width:]):
            raise UsageError(f"{path}, line {line}: {len(row)} cells, but the header has {width}")
        yield line, dict(zip(header, row, strict=False))


def _question(record: Mapping[str, object], columns: Columns) -> Question:
    cells = {_plain(name): " ".join(str(value).split()) for name, value in record.items() if value is not None}
    if missing := columns.missing_from(cells):
        raise ValueError(f"no field named {', '.join(missing)}; name the file's own with --columns")
    answer_names = columns.answers_among(cells)
    if empty := [name for name in (columns.question, *answer_names, columns.label) if not cells[name]]:
        raise ValueError(f"{empty[0]} is empty")
    # Columns named answer1, answer2... count from 1.
    first = 1 if not columns.answers and answer_names[0] == "answer1" else 0
    labels: dict[object, int] = {first + index: index for index in range(len(answer_names))}
    labels |= {chr(ord("a") + index): index for index in range(len(answer_names))}
    label: object = cells[columns.label].lower()
    with suppress(ValueError):  # A spreadsheet may save 2 as 2.0, 2,00 or 2E+00.
        label = float(cells[columns.label].replace(",", "."))
    if label not in labels:
        last = first + len(answer_names) - 1
        raise ValueError(f"{columns.label} is {cells[columns.label]!r}; use {first} to {last}, or a letter")
    prompt = f"{cells.get(columns.context or 'context', '')}\nQuestion: {cells[columns.question]}\nAnswer:"
    return Question(prompt.lstrip(), tuple(cells[name] for name in answer_names), labels[label])


def read_questions(path: Path, column_option: str | None = None) -> list[Question]:
    columns = Columns.parse(column_option)
    questions = []
    for line, record in json_records(path) if is_json_lines(path) else _csv_records(path, columns):
        try:
            questions.append(_question(record, columns))
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {error}") from error
    if not questions:
        raise UsageError(f"{path} holds no questions")
    return questions
