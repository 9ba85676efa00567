"""A child process whose output is kept, and whose whole tree can be ended."""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import BinaryIO

import psutil

_TAIL_LINES = 30
_LONGEST_LINE = 4096


def describe_exit(code: int) -> str:
    names = {each.value: each.name for each in signal.Signals}  # Most real-time signals have none.
    return f"was killed by {names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with status {code}"


class Child:
    """Runs in a session of its own, so that Ctrl-C reaches only the parent, which then decides."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: BinaryIO, mark: str = "") -> None:
        """With a `mark`, the tree is ended even if this process is killed. That names a variable of the environment
        whose value no other tree has. Without one, the child must notice by itself that its input has closed.
        """
        self._process = Popen(command, env=environment, stdin=PIPE, stdout=PIPE, stderr=STDOUT, start_new_session=True)
        self._guard = _start_guard(self._process.pid, mark, environment[mark]) if mark else None
        self._tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._pump = threading.Thread(target=self._copy_output, args=(log,), daemon=True)
        self._pump.start()
        self.pid, self.poll, self.wait = self._process.pid, self._process.poll, self._process.wait

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def tail(self) -> str:
        return b"".join(self._tail).decode(errors="replace").rstrip()

    def close_input(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def kill(self) -> None:
        _kill_tree(self._process.pid, is_alive=self.poll() is None)
        if self._guard:
            with self._guard:
                self._guard.kill()
        self.wait()
        self.close_input()
        self._pump.join(timeout=2)

    def _copy_output(self, log: BinaryIO) -> None:
        output = self._process.stdout
        assert output
        with output:
            while line := output.readline(_LONGEST_LINE):
                self._tail.append(line)
                with suppress(OSError, ValueError):  # A full disk must not block the child.
                    log.write(line)
                    log.flush()


def _kill_tree(pid: int, *, is_alive: bool, others: Sequence[psutil.Process] = ()) -> None:
    descendants = list(others)  # Launchers such as torchrun put their ranks in other sessions.
    if is_alive:
        with suppress(psutil.Error):
            descendants += psutil.Process(pid).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()


def _start_guard(pid: int, variable: str, value: str) -> "Popen[bytes]":
    """A shell waits on a pipe that closes however this process dies, so Python starts only if there is work."""
    end_the_tree = sys.executable, "-P", "-m", __name__, str(pid), variable, value
    command = "/bin/sh", "-c", 'read -r _; exec "$@"', "pairing-guard", *end_the_tree
    return Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)


def _end_orphaned_tree(pid: int, variable: str, value: str) -> None:
    """A launcher may have died of its closed output by now, and then only the mark tells its ranks."""
    marked = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(variable) == value]
    _kill_tree(pid, is_alive=True, others=marked)


def rank_environment(threads: int, num_hosts: int = 1) -> dict[str, str]:
    defaults = {
        "TOKENIZERS_PARALLELISM": "false",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # Left alone, glibc hands large tensors back to the kernel, and every step faults them in again.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    }
    if num_hosts == 1:
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return defaults | dict(os.environ) | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))


def launcher_command(module: str, argument: object) -> list[str]:
    """Collecting garbage takes a third of the time of importing torch. The launcher turns it on again as it forks."""
    run = "import gc, runpy, sys; gc.disable(); runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    return [sys.executable, "-P", "-c", run, module, str(argument)]


if __name__ == "__main__":
    _end_orphaned_tree(int(sys.argv[1]), *sys.argv[2:])
