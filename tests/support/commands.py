"""Runs the real command line, in real processes."""

import atexit
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pairing.config.network import Address
from pairing.store.folder import RunFolder

PAIRING = (sys.executable, "-m", "pairing")
BRIEF = ("--attribution-budget", "0.1s")
AMPLE = "200s"
"""A budget for attribution that ends by its evidence. A busy machine then takes longer, and finds the same."""
QUICK = ("--seq-len", "16", "--batch-size", "2", "--device", "cpu", *BRIEF)


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str
    folder: Path | None

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def first(self):
        first = self.result["first_divergence"]
        return first["step"], first["rank"], first["phase"], first["site"]

    @property
    def digests(self):
        return {side["final_digest"] for side in self.result["workers"].values()}

    @property
    def launches(self):
        return len(list((self.folder / "logs").iterdir()))

    def events(self, kind):
        return [event for event in RunFolder(self.folder).events() if event.event == kind]


def pairing(command, *arguments, out=None, env=None, cwd=None):
    line = [*PAIRING, command, *(["--out", out] if out else []), *arguments]
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd)
    assert "Traceback" not in done.stderr, done.stderr
    return Run(done.returncode, done.stdout, done.stderr, out)


def inject(*specs):
    return [word for spec in specs for word in ("--inject", spec)]


def free_address(host="127.0.0.1"):
    """Nothing listens there, and the port stays bound, so that Linux gives it to nobody who asks for any port.

    A server that names it can still listen, with SO_REUSEADDR.
    """
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return str(Address(host, holder.getsockname()[1]))


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def steps_stored(folder):
    events = folder / "events.jsonl"
    return events.read_text().count('"event":"step"') - 1 if events.exists() else 0


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


class Cluster:
    """Commands in the background, all ended when the test is."""

    def __init__(self, folder):
        self.folder, self.out, self.address = folder, folder / "run", free_address()
        self.processes, self._seen = {}, set()

    def start(self, name, *arguments, env=None, cwd=None, prefix=()):
        with (self.folder / f"{name}.out").open("w") as out, (self.folder / f"{name}.err").open("w") as err:
            line = list(map(str, [*prefix, *PAIRING, *arguments]))
            self.processes[name] = psutil.Popen(line, stdout=out, stderr=err, env=os.environ | (env or {}), cwd=cwd)
        return self.processes[name]

    def coordinator(self, *job, **how):
        return self.start("coordinator", "coordinator", "--listen", self.address, "--out", self.out, *job, **how)

    def worker(self, role, *arguments, name=None, address=None, **how):
        line = ["worker", "--role", role, "--coordinator", address or self.address, *arguments]
        return self.start(name or role, *line, **how)

    def pair(self, *job):
        """Starts all three, and returns once they are training."""
        self.coordinator(*job), self.worker("reference"), self.worker("suspect")
        self.wait_for_step(2)

    def wait_for_step(self, step):
        wait_until(lambda: steps_stored(self.out) >= step)
        self.everyone()

    def ranks(self, role):
        (launcher,) = self.processes[role].children()
        return sorted(launcher.children(), key=lambda rank: rank.pid)

    def everyone(self):
        for process in self.processes.values():
            with suppress(psutil.NoSuchProcess):
                self._seen |= {process, *process.children(recursive=True)}
        return self._seen

    def finish(self, name="coordinator", seconds=280):
        code = self.processes[name].wait(seconds)
        stdout, stderr = ((self.folder / f"{name}.{stream}").read_text() for stream in ("out", "err"))
        return Run(code, stdout, stderr, self.out)

    def assert_all_end(self, seconds=30):
        wait_until(lambda: all(map(is_gone, self._seen)), seconds)

    def close(self):
        for process in self.everyone():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self.processes.values():
            process.wait()
