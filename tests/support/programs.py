"""What a test needs from outside Python, and skips without."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests/scripts"


def program(name):
    if path := shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin"):
        return path
    if os.environ.get("PAIRING_TEST_REQUIRE_PROGRAMS"):
        pytest.fail(f"{name} is not installed")
    pytest.skip(f"{name} is not installed")


def hub_model(name):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"cannot download {name}: {type(error).__name__}")


def as_root(*command, why):
    """Runs a set-up command that needs privileges, and skips the test where it is refused."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"cannot {why}: {done.stderr.strip()}")
