"""Tells the files that a script downloaded from those that it computed. No rerun should fetch them again."""

import functools
import os
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

from pairing.script.hooks.imports import AfterImport
from pairing.script.launch.observations import Observations, Seen, read_observations

# The Hugging Face clients download with native code too.
_HUB_CACHE = re.compile(r"/(models|datasets)--[^/]+/|/huggingface/(hub|xet|modules|download)/|/datasets/downloads/")
_FETCHER = re.compile(r"\b(curl|wget|aria2c|gsutil|s3cmd|s5cmd|rclone|scp|aws s3|gcloud storage)\b")
_FIRST_BYTES = 64 << 10


def watch_downloads(observations: Observations) -> None:
    """urllib3 unpacks a body that came compressed, so there it is also seen after that."""

    def watch(method_name: str, module: ModuleType) -> None:
        method: Callable[..., Any] | None = getattr(module.HTTPResponse, method_name, None)
        begun: WeakSet[object] = WeakSet()
        if method is None:
            return

        @functools.wraps(method)
        def watched(response: object, *args: Any, **kwargs: Any) -> Any:
            if (data := method(response, *args, **kwargs)) and response not in begun:
                begun.add(response)
                observations.note(Seen.RECEIVED, len(start := data[:_FIRST_BYTES]), zlib.crc32(start))
            return data

        setattr(module.HTTPResponse, method_name, watched)

    def on_command(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.system"):
            words = arguments[1] if event == "subprocess.Popen" else arguments
            if _FETCHER.search(line := " ".join(map(os.fsdecode, words))):
                observations.note(Seen.FETCHED_WITH, line)

    AfterImport("http.client", functools.partial(watch, "read")).__enter__()
    AfterImport("urllib3.response", functools.partial(watch, "_decode")).__enter__()
    sys.addaudithook(on_command)


class Downloads:
    """Those of the launch whose observations are in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._starts = set(read_observations(folder, Seen.RECEIVED))
        lines = read_observations(folder, Seen.FETCHED_WITH)
        self._fetched = {name for (line,) in lines for name in re.split(r"""[\s/'"=?>]+""", line)}
        self._known: dict[str, bool] = {}

    def __contains__(self, path: str) -> bool:
        if path not in self._known:
            self._known[path] = True  # Opening it asks again.
            is_named = bool(_HUB_CACHE.search(path)) or os.path.basename(path) in self._fetched
            self._known[path] = is_named or self._begins_as_a_response(path)
        return self._known[path]

    def _begins_as_a_response(self, path: str) -> bool:
        if self._starts:
            with suppress(OSError), open(path, "rb") as file:
                start = file.read(_FIRST_BYTES)
                # A short answer, such as `{`, begins many files.
                sizes = {size for size, _ in self._starts if size >= min(len(start), 256)}
                return any((size, zlib.crc32(start[:size])) in self._starts for size in sizes)
        return False
