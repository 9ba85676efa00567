"""Which line of the user's own code something happens on. It needs only the standard library."""

import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE = re.compile(r".*/(?:site|dist)-packages/(.*)")
# These read, write and list just what their caller tells them to.
_DO_AS_TOLD = re.compile(r"(numpy|pandas|pyarrow|scipy|safetensors|PIL|joblib|yaml)/|torch/serialization\.py")
_KEEP_THEIR_OWN_FILES = re.compile(r"importlib|/logging/|/(linecache|tokenize|tempfile|shutil)\.py|/multiprocessing/")


def line_of(frame: FrameType) -> str:
    return line_at(frame.f_code.co_filename, frame.f_lineno)


def line_at(file: str, number: int) -> str:
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{number}"


def text_of(line: str) -> str:
    file, _, number = line.rpartition(":")
    linecache.checkcache(file := os.path.abspath(file))
    return linecache.getline(file, int(number))


def is_users(file: str) -> bool:
    return not (file.startswith(_OURS) or _PACKAGE.match(file) or is_standard(file) or "/torchinductor_" in file)


def innermost_line(left_out: tuple[str, ...] = (), inside: str = "") -> str | None:
    """Outside Pairing, the standard library and those folders. It may be a library's.

    `inside` names a function whose callers do not count.
    """
    frames = takewhile(lambda frame: frame.f_code.co_name != inside, _callers())
    outside = (frame for frame in frames if not frame.f_code.co_filename.startswith(left_out))
    return next((line_of(frame) for frame in outside if not is_standard(frame.f_code.co_filename)), None)


def users_line() -> str | None:
    return next((line_of(frame) for frame in _callers() if is_users(frame.f_code.co_filename)), None)


def line_that_asked() -> str | None:
    """The user's line that asked for a file operation. None if a library does it for its own ends, as for a log."""
    for frame in _callers():
        if is_users(file := frame.f_code.co_filename):
            return line_of(frame)
        if (
            not _DO_AS_TOLD.match(package[1])
            if (package := _PACKAGE.match(file))
            else _KEEP_THEIR_OWN_FILES.search(file)
        ):
            break
    return None


def is_importing_a_library() -> bool:
    """Whether an import lies between here and the user's own code."""
    outside = takewhile(lambda frame: not is_users(frame.f_code.co_filename), _callers())
    return any("importlib._bootstrap" in frame.f_code.co_filename for frame in outside)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


def is_standard(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen")) and not _PACKAGE.match(file)
