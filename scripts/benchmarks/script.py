"""What watching costs a user's script, and how the built-in model compares with that script's."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scripts.benchmarks.runs import Ratio, result_of, small_job


def watching(_device: str) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "seconds")

        def seconds(how: str, *prefix: str) -> float:
            loop = [sys.executable, str(Path(__file__).with_name("llama_loop.py")), how, str(out)]
            subprocess.run([*prefix, *loop], check=True, capture_output=True, cwd=folder)
            return json.loads(out.read_text())

        watched = seconds("plain", sys.executable, "-m", "pairing", "record", "--trace", "trace", "--")
        plain, debugged = seconds("plain"), seconds("debug-mode")
    yield "watched step ÷ plain step, Hugging Face Llama", "≤ 1.15", watched / plain
    yield "`DebugMode` with tensor hashes ÷ plain step", "for comparison", debugged / plain
    yield (
        "our tokens a second ÷ `transformers` with fused AdamW",
        "≥ 1.0",
        plain / result_of("train", *small_job("cpu"))["step_seconds"],
    )
