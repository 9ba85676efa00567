"""The user's command, with its own input, output, signals and exit code."""

import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

import psutil

from pairing.errors import file_errors

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SECONDS_TO_ARRIVE = 0.1
_SECONDS_TO_STOP = 20


class JobProcess:
    """It shares this process's group and terminal. If this process is killed, the job goes on."""

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], on_late_signal: Callable[[], None], *, quiet: bool
    ) -> None:
        """A `quiet` job's output goes to standard error. `on_late_signal` is for one that comes after its end."""
        self._on_late_signal, self._bystander = on_late_signal, _start_bystander()
        with file_errors(command[0]):  # A launcher such as Slurm's may have left descriptors open for it.
            self._process = Popen(
                command, env=variables, stdout=sys.stderr.fileno() if quiet else None, close_fds=False
            )
        for number in _FORWARDED:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        self.wait = self._process.wait

    def stop(self) -> None:
        """Its launcher first, or torchrun would start the ranks again on the same device."""
        family = []
        with suppress(psutil.Error):
            family = [leader := psutil.Process(self._process.pid), *leader.children(recursive=True)]
        for member in family:
            with suppress(psutil.Error):
                member.terminate()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while any(map(_is_running, family)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for member in family:
            with suppress(psutil.Error):
                member.kill()

    def _on_signal(self, number: int, _frame: object) -> None:
        """A terminal or a scheduler signals the job too, and a second Ctrl-C means more than one does."""
        was_running = self._process.returncode is None
        try:
            self._bystander.wait(_SECONDS_TO_ARRIVE)
            self._bystander = _start_bystander()
        except TimeoutExpired:
            self._process.send_signal(number)
        if not was_running:
            self._on_late_signal()


def _start_bystander() -> "Popen[bytes]":
    """It dies of any signal that is sent to the whole group, and ends with this process."""
    return Popen(["/bin/sh", "-c", "ulimit -c 0; exec cat"], stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def end_as(code: int) -> int:
    """A job that died of a signal takes this process with it, by the same signal."""
    if code < 0:
        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code
