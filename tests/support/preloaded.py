"""Launches of a script that skip the import of torch, which is most of what a short one costs.

Each is a real process, forked from one that has imported torch under the same environment variables.
"""

import gc
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from pairing.script.launch.runner import Outcome


class Preloaded:
    def __init__(self):
        self._servers = {}

    def run(self, runner, options, variables, log, deadline=None):
        """In place of `CommandRunner.run`, for `python SCRIPT ARGUMENTS`."""
        options, variables = runner.prepare(options), dict(variables)
        late = {"PAIRING_RUN": variables.pop("PAIRING_RUN"), "PAIRING_LAUNCH": options.save(), "RANK": "0"}
        # Runs differ in their hash seeds, unless those are pinned.
        key = str(variables), "PYTHONHASHSEED" in variables or late["PAIRING_RUN"]
        if key not in self._servers:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._servers[key] = subprocess.Popen([sys.executable, "-P", __file__], env=os.environ | variables, **pipes)
        server = self._servers[key]
        print(
            json.dumps(
                [runner.command[1:], late, os.getcwd(), os.path.abspath(log.name), str(options.scratch.stop_file)]
            ),
            file=server.stdin,
            flush=True,
        )
        return Outcome.of(options, int(server.stdout.readline()), Path(log.name).read_text())

    def close(self):
        for server in self._servers.values():
            with server:
                server.kill()


def _launch(arguments, variables, folder, log):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.chdir(folder)
    os.environ.update(variables)
    sys.argv = arguments
    sys.modules["torch"].seed()
    sys.modules["numpy.random"].seed()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.
    bootstrap.start()
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    import numpy.random  # noqa: F401
    import torch._dynamo  # noqa: F401

    from pairing import bootstrap

    gc.freeze()
    for line in iter(sys.stdin.readline, ""):
        *launch, stop_file = json.loads(line)
        (process := multiprocessing.get_context("fork").Process(target=_launch, args=launch)).start()
        while process.is_alive() and not os.path.exists(stop_file):
            process.join(0.05)
        if is_stopped := process.is_alive():
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.join()
        print(0 if is_stopped else process.exitcode, flush=True)
