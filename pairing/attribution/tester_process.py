"""Starts a tester beside the job, with a rank's own Python, environment and device, and talks to it."""

import json
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from subprocess import DEVNULL, Popen

import pairing
from pairing.attribution.requests import Parcel, Problem
from pairing.process import describe_exit
from pairing.record import Record

# The job's environment may lack Pairing and its dependencies. Ours come last, so that the job's torch is the one.
_WITH_OUR_PATH = (
    "import json, runpy, sys; home, *ours = json.loads(sys.argv.pop(1)); sys.path += ours; "
    "sys.path.insert(0, home); import pairing; del sys.path[0]; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


class HowToLaunch(Record):
    """As `process_as_launched` gives it. It never leaves the node."""

    python: str
    directory: str
    variables: dict[str, str]
    cores: list[int]
    device: str


class TesterProcess:
    """It starts at the first request, and ends when this process does."""

    def __init__(self, launch: HowToLaunch, place: int | None = None, *, on_the_host: bool = False) -> None:
        kind = "cpu" if on_the_host else launch.device.partition(":")[0]
        self._device = kind if kind == "cpu" else launch.device if place is None else f"{kind}:{place}"
        self._cores = [place] if kind == "cpu" and place is not None else launch.cores
        self._launch, self._lock = launch, threading.Lock()
        self._process: Popen[bytes] | None = None

    def ask(self, request: Parcel) -> Parcel:
        with self._lock:
            try:
                if not self._process:
                    self._start()
                for part in request.pack():
                    self._pipe.send_bytes(part)
                return Parcel.unpack(self._pipe.recv_bytes(), self._pipe.recv_bytes())
            except (OSError, EOFError) as error:
                ended, self._process = self._process, None
                return Problem(detail=f"its tester {describe_exit(ended.wait())}" if ended else f"{error}")

    def close(self) -> None:
        if process := self._process:
            with suppress(OSError):
                process.kill()
            process.wait()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        python = [self._launch.python, "-P", "-c", _WITH_OUR_PATH]
        python.append(json.dumps([str(Path(pairing.__file__).parents[1]), *sys.path]))
        task = json.dumps([theirs.fileno(), self._device, self._cores, python])
        with theirs:
            self._process = Popen(
                [*python, Path(__file__).with_name("tester_main.py"), task],
                env=self._launch.variables,
                cwd=self._launch.directory,
                pass_fds=[theirs.fileno()],
                stdin=DEVNULL,
                stdout=DEVNULL,
                stderr=DEVNULL,
                start_new_session=True,
            )
