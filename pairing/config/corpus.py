"""Reads training text, or makes some."""

import json
import random
from collections.abc import Iterator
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
