"""Launches a user's command with probes attached, and reads what its processes leave behind."""

import math
import os
import random
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import xxhash

import pairing
from pairing.compare.streams import TRACE_LINK, Stream, StreamId, read_streams
from pairing.config.comparison import Comparison
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import Failure, UsageError, file_errors
from pairing.operators.logged import target_file
from pairing.probe.keys import Role
from pairing.process import Child, describe_exit
from pairing.script.launch.instruments import OPTIONS_VARIABLE, XXHASH_VARIABLE, LaunchOptions, Scratch
from pairing.script.launch.outputs import WrittenFile, outputs_of
from pairing.store.events import Failed, Struck
from pairing.store.from_streams import first_processes

_BOOT = Path(pairing.__file__).parent / "script" / "boot"
_SCRIPT_PORTS = range(10_000, 29_000)  # Below torchrun's defaults, Kubernetes' node ports and the ephemeral ports.
_OFFLINE = {"WANDB_MODE": "disabled", "COMET_START_ONLINE": "0", "NEPTUNE_MODE": "offline"}


def trackers_turned_off() -> list[str]:
    return [f"{name}={value}" for name, value in _OFFLINE.items() if name not in os.environ]


def check_command(command: Sequence[str], verb: str = "check") -> None:
    if not command:
        raise UsageError(f"give the command after --, as in: pairing {verb} -- python train.py")
    if not shutil.which(command[0]):
        raise UsageError(f"{command[0]}: no such program, or it is not executable")


def boot_variables() -> dict[str, str]:
    """With these, every Python process of a command begins in `script/boot`."""
    return {
        XXHASH_VARIABLE: str(Path(xxhash.__file__).parents[1]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")])),
    }


def _free_port() -> int:
    """Not an ephemeral port: the kernel may give that away in the seconds that a script takes to start listening."""
    for port in random.SystemRandom().sample(_SCRIPT_PORTS, 100):
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return port
    raise UsageError(f"found no free port from {_SCRIPT_PORTS[0]} to {_SCRIPT_PORTS[-1]} for {{port}}")


@dataclass(frozen=True)
class Outcome:
    options: LaunchOptions
    streams: dict[StreamId, Stream]
    outputs: dict[str, WrittenFile]
    failure: Failure | None = None
    detail: str = ""
    output: str = ""
    was_asked_to_stop: bool = False

    @classmethod
    def of(cls, options: LaunchOptions, code: int = 0, output: str = "") -> "Outcome":
        folder = options.scratch.path
        outcome = cls(options, read_streams(folder), outputs_of(options), output=output)
        endings = [stream.ending for stream in outcome.streams.values()]
        errors = [ending.error for ending in endings if ending and ending.error]
        if (problem := options.scratch.problem_file).exists():
            return replace(outcome, failure=Failure.USAGE, detail=problem.read_text())
        if not endings and (too_old := folder / "too-old").exists():
            return replace(outcome, failure=Failure.USAGE, detail=f"{too_old.read_text()} is older than Python 3.11")
        signals = [ending.signal for ending in endings if ending and ending.signal]
        # When one rank crashes, a launcher signals the others. That is still a crash.
        if signals and (len(signals) == len(endings) or (all(endings) and not code and not errors)):
            detail = f"ended early, after {signals[0]}"
            return replace(outcome, failure=Failure.KILLED, detail=detail, was_asked_to_stop=True)
        if code < 0 or (code > 128 and not errors and not all(endings)):  # A shell turns a signal into 128 + N.
            return replace(outcome, failure=Failure.KILLED, detail=describe_exit(code))
        if code or errors:
            detail = f"raised {errors[0].splitlines()[0]}" if errors else describe_exit(code)
            return replace(outcome, failure=Failure.WORKLOAD, detail=detail)
        if not all(endings):
            return replace(outcome, failure=Failure.KILLED, detail="had a process that ended without its last probes")
        return outcome

    @property
    def folder(self) -> Path:
        return self.options.scratch.path

    @property
    def file_digests(self) -> dict[str, str]:
        return {name: each.digest for name, each in self.outputs.items()}

    @property
    def saved_files(self) -> set[str]:
        """Those whose tensors or arrays were digested as they were saved."""
        return {save.file for stream in self.streams.values() for save in stream.saves()}

    def strikes(self, job: Comparison) -> list[Struck]:
        """Nothing, unless this is a drill."""
        specs = path.read_text("utf-8").split("\0") if (path := self.options.scratch.strikes_file).exists() else []
        return [Struck.of(job, specs)] if job.inject else []

    def array_files(self) -> dict[str, WrittenFile]:
        """Those that only their bytes tell of."""
        arrays = {name: each for name, each in self.outputs.items() if each.is_array}
        return {name: arrays[name] for name in sorted(arrays.keys() - self.saved_files)} if arrays else {}

    def files_against(self, earlier: Mapping[str, str]) -> dict[str, tuple[str | None, str | None]]:
        """Those that must be the same as in an earlier run, with both digests."""
        arrays = self.array_files().keys() & earlier.keys() if self.options.saving.saves else ()
        return {
            name: (earlier.get(name), self.file_digests.get(name))
            for name in (*self.options.saving.files, *sorted(arrays))
        }

    @property
    def is_compiled(self) -> bool:
        return any(stream.is_compiled for stream in self.streams.values())

    @property
    def leftovers(self) -> list[str]:
        return [name for stream in self.streams.values() if stream.ending for name in stream.ending.leftovers]

    def by_rank(self) -> dict[int, Stream]:
        return first_processes(self.streams)

    def failed(self, role: Role) -> list[Failed]:
        return [Failed(failure=self.failure, role=role, detail=self.detail, output=self.output)] if self.failure else []


class CommandRunner:
    """Each launch gets a scratch folder, a `{run_dir}` and a `{port}` of its own."""

    def __init__(self, command: Sequence[str], scratch: Path) -> None:
        self.command, self._scratch = tuple(command), scratch
        self._first_launch: float | None = None

    @property
    def has_launched(self) -> bool:
        return self._first_launch is not None

    def prepare(self, options: LaunchOptions) -> LaunchOptions:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        now = folder.stat().st_mtime  # The clock that files are stamped with is a coarse one.
        earlier = [self._first_launch, now] if self._first_launch else [now, math.inf] if options.joins_a_pair else []
        self._first_launch = self._first_launch or now
        if options.probing.trace_file:
            (folder / TRACE_LINK).symlink_to(options.probing.trace_file)
        return replace(options, scratch=Scratch(str(folder), os.getcwd(), now, earlier))

    def start(self, options: LaunchOptions, variables: Mapping[str, str], log: BinaryIO) -> Child:
        (run_dir := options.scratch.run_dir).mkdir()
        port = str(_free_port())
        command = [word.replace("{run_dir}", str(run_dir)).replace("{port}", port) for word in self.command]
        environment = _OFFLINE | dict(os.environ) | dict(variables) | boot_variables()
        environment[OPTIONS_VARIABLE] = options.save()
        if options.connects:
            environment["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # DataLoader workers fork, and never use gRPC.
        else:
            environment.pop(TOKEN_VARIABLE, None)
        with file_errors(command[0]):
            child = Child(command, environment, log, mark=OPTIONS_VARIABLE)
        child.close_input()
        return child

    def run(self, options: LaunchOptions, variables: dict[str, str], log: BinaryIO, deadline: float | None) -> Outcome:
        options = self.prepare(options)
        return finish(self.start(options, variables, log), options, deadline)


def finish(
    child: Child, options: LaunchOptions, deadline: float | None = None, tick: Callable[[], object] = lambda: None
) -> Outcome:
    """Waits for a command to end, to ask to be stopped, or to reach the probe that its operators were traced to."""
    targets = [
        target_file(options.scratch.path, rank)
        for _, rank, _, _ in options.tracing.targets
        if not options.tracing.goes_on
    ]
    with child:
        while child.poll() is None and not (
            options.scratch.stop_file.exists() or (targets and all(map(Path.exists, targets)))
        ):
            if deadline and time.monotonic() > deadline:
                raise TimeoutError
            tick()
            time.sleep(0.05)
    outcome = Outcome.of(options, 0 if options.scratch.stop_file.exists() else child.wait(), child.tail)
    shutil.rmtree(options.scratch.run_dir, ignore_errors=True)
    return outcome
