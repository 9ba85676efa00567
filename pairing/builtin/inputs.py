"""What a node loads once, before its ranks start: the model's files and the tokenized data."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer
from xxhash import xxh3_64, xxh3_64_hexdigest

from pairing.builtin.architecture import PRESETS, Architecture
from pairing.builtin.choices import Choices, Encode
from pairing.builtin.data import Dataset, Text
from pairing.builtin.data_files import made_up_corpus, read_corpus, read_questions
from pairing.builtin.model_files import find, load_architecture, weight_files
from pairing.builtin.preflight import check_model
from pairing.builtin.weights import locate
from pairing.config.job import Job
from pairing.errors import UsageError


@dataclass(frozen=True)
class JobInputs:
    architecture: Architecture
    weight_sources: dict[str, Path]
    """Empty for random weights."""
    dataset: Dataset
    test_questions: Choices | None
    identity: dict[str, str]
    """What two sides must share to be comparable."""


def load_inputs(job: Job) -> JobInputs:
    architecture = load_architecture(job.model)
    check_model(job, architecture)
    is_pretrained = job.model not in PRESETS and job.init != "random"
    files = weight_files(job.model) if is_pretrained else []
    sources = locate(architecture, files) if files else {}
    encode = _encoder(job.model, architecture)

    def questions(path: Path) -> Choices:
        return Choices(read_questions(path, job.columns), encode, job.seq_len)

    dataset: Dataset
    if job.task == "multiple-choice" and job.data:
        dataset = questions(job.data)
    else:
        dataset = Text(encode(read_corpus(job.data) if job.data else made_up_corpus(job.seed)), job.seq_len)

    identity = job.identity() | {
        "architecture": architecture.digest(),
        "weights": "+".join(map(_file_digest, files)) or "random",
        "data": xxh3_64_hexdigest(dataset.contents()),
    }
    return JobInputs(architecture, sources, dataset, questions(job.eval_data) if job.eval_data else None, identity)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def _encoder(model: str, architecture: Architecture) -> Encode:
    """The model's own tokenizer. A model without one reads bytes."""
    if (path := find(model, "tokenizer.json")) is None:
        if architecture.vocab_size < 256 or find(model, "tokenizer.model"):
            raise UsageError(f"--model {model} has no tokenizer.json; add one")
        return lambda text: text.encode(errors="replace")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise UsageError(f"{path} is not a tokenizer: {error}") from error
    if tokenizer.get_vocab_size() > architecture.vocab_size:
        raise UsageError(f"{path} has more tokens than the model's vocab_size of {architecture.vocab_size}")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
