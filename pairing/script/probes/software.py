"""What a script has imported: each package by its version, and its own modules by their source."""

import importlib.metadata
import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64

from pairing.compare.streams import MODULE

# The environment has the first four. The last two belong to the interpreter's start, not to the script.
_LEFT_OUT = {"__main__", "__mp_main__", "pairing", "torch", "sitecustomize", "usercustomize"}
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def loaded_software() -> dict[str, str]:
    files: dict[str, list[str]] = defaultdict(list)
    versions: dict[str, object] = {}
    for name, module in sorted(sys.modules.copy().items()):
        package = name.partition(".")[0]
        if package not in _LEFT_OUT and package not in sys.stdlib_module_names:
            attributes = _attributes(module)
            versions[name] = attributes.get("__version__")
            if isinstance(path := attributes.get("__file__"), str):
                files[package].append(path)

    software = {}
    for package, paths in files.items():
        if version := versions.get(package) or _installed_version(package):
            software[package] = str(version)
        if _INSTALLED.isdisjoint(paths[0].split(os.sep)) and not paths[0].startswith(_STANDARD_LIBRARY):
            software[MODULE + package] = _digest_of_files(paths)
    return software


def _attributes(module: object) -> dict[str, object]:
    """Asked in the usual way, a lazy module would import what it stands for."""
    try:
        return dict(object.__getattribute__(module, "__dict__"))
    except AttributeError:
        return {}


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _digest_of_files(paths: list[str]) -> str:
    digest = xxh3_64()
    for path in paths:
        with suppress(OSError):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()
