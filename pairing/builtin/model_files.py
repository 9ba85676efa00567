"""Finds a model's config, tokenizer and weights, in a folder or on the Hugging Face hub."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pairing.builtin.architecture import PRESETS, Architecture, from_config
from pairing.errors import UsageError, file_errors


class NotCached(UsageError):
    """The hub cannot be asked, so it is not known whether the model has the file."""


def find(model: str, name: str) -> Path | None:
    """One file of a model, downloaded if need be; None if the model has no such file."""
    if model in PRESETS:
        return None
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None

    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(model, name))
    except errors.LocalEntryNotFoundError as error:
        if try_to_load_from_cache(model, name) is _CACHED_NO_EXIST:
            return None
        raise NotCached(
            f"--model {model} is not tiny, small, wide-N or a folder; its {name} is not in the cache, and the "
            "Hugging Face hub is offline or out of reach. Download the model first, or name its folder"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        raise UsageError(
            f"--model {model} is not tiny, small, wide-N or a folder, and the Hugging Face hub "
            f"does not give it ({type(error).__name__})"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        with file_errors(str(path)):
            value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UsageError(f"{path}: expected a JSON object")
    return value


def load_architecture(model: str) -> Architecture:
    if model in PRESETS:
        return PRESETS[model]
    if (config := find(model, "config.json")) is None:
        raise UsageError(f"--model {model}: found no config.json; use tiny, small, wide-N, a folder or a hub name")
    return from_config(_read_json(config), f"--model {model}")


def weight_files(model: str) -> list[Path]:
    with suppress(NotCached):  # A model in several files has an index instead.
        if whole := find(model, "model.safetensors"):
            return [whole]
    index = find(model, "model.safetensors.index.json")
    weight_map = _read_json(index).get("weight_map") if index else None
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    files = [path for name in names if (path := find(model, name))]
    if not files or len(files) < len(names):
        raise UsageError(f"--model {model}: its safetensors weights are missing; add them, or use --init random")
    return files
