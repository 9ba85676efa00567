"""One rank's watch: which checks run in which step, what it tells the node's agent, and the orders that it obeys."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from pairing.hardware.environment import describe_machine, identify, process_as_launched
from pairing.hardware.gpus import gpu_module, is_gpu
from pairing.probe.digest import Digests, notes_on_digests
from pairing.probe.tensors import dtype_name, memory_of, unobserved
from pairing.sampling.kept_call import KeptCall, SavedCall
from pairing.sampling.routes import Route
from pairing.sampling.sampler import Sampler, Whence
from pairing.sampling.stopwatch import Stopwatch
from pairing.script.probes.names import Names
from pairing.script.probes.sink import rank_and_world
from pairing.watch.job.budget import Budget
from pairing.watch.job.channel import FAULTY_EXIT_CODE, WATCH_VARIABLE, Channel, Check, Settings
from pairing.watch.job.correction import Corrector
from pairing.watch.job.recompute_check import RecomputeCheck
from pairing.watch.job.replica_digests import ReplicaDigests

_SHARE_OF = {"survey": 0.05, Check.RECOMPUTE: 0.25, Check.REPLICAS: 0.1}
"""Of the budget, at most. The rest goes to the kernels."""
_FEWEST_STEPS_BETWEEN_SURVEYS = 50
_STEPS_OF_FOCUS = 500
_MOST_SAMPLES_WAITING = 128
_REPORT_SECONDS = 0.5


class RankWatch:
    def __init__(
        self, settings: Settings, device: torch.device, names: Names, on_error: Callable[[Exception], None]
    ) -> None:
        if device.type != "cpu" and not is_gpu(device.type):
            raise NotImplementedError(f"it cannot check the kernels of a {device.type} device")
        self.channel, self.on_error = Channel(settings), on_error
        self._device, self._folder, self._budget = device, Path(settings.folder), Budget(settings.budget)
        stopwatch = Stopwatch(digests := Digests())
        self._sampler = Sampler(device, digests, stopwatch, self)
        self.recompute_check = RecomputeCheck(digests, stopwatch, self._on_recomputation, on_error)
        self._replicas = ReplicaDigests(names, digests, stopwatch, self.channel.send)
        self._corrector = Corrector(device, self._cannot_correct)
        self._step, self._is_checking, self._last_survey = 1, False, 0
        self._spent: Counter[str] = Counter()
        self._step_began, self._hook_seconds, self._reported = 0.0, 0.0, 0.0
        self._num_wrong, self._num_samples_waiting, self._numbers = 0, 0, count()
        self._no_case_until: dict[tuple[str, Route], float] = {}
        self._focus, self._focus_until = "", 0
        self._introduce()

    def before_update(self, optimizer: Optimizer, *, is_leader: bool) -> None:
        began = time.perf_counter()
        self.obey()
        if self._is_checking:
            self._sampler.is_updating = is_leader
            self._replicas.note_optimizer(optimizer)
            if is_leader and self._replicas.is_on:
                self._replicas.take(self._step)
        else:
            self._hook_seconds += time.perf_counter() - began

    def end_step(self) -> None:
        checking = self._finish_checks() if self._is_checking else 0
        ended = time.perf_counter()
        if self._step > 2:  # Until then the job warms up, and the watch makes its first survey.
            self._budget.note_step(ended - self._step_began, checking, self._hook_seconds)
        if self._is_checking:
            self._budget.fit_bursts_to(self._sampler.table.costliest_check)
        if ended > self._reported + _REPORT_SECONDS and not self.channel.is_behind:
            self._report(self._step)
        self._step, self._step_began = self._step + 1, ended
        self._is_checking = self._budget.is_due(self._step) or self.recompute_check.is_urgent
        if self._is_checking:
            self._begin_checks()
        self._hook_seconds = time.perf_counter() - ended

    def obey(self) -> None:
        for order in self.channel.orders():
            self._obey(order)

    def close(self) -> None:
        self.stand_down()
        self.recompute_check.flush()
        self._report(self._step - 1)
        self.channel.close()

    def stand_down(self) -> None:
        """A convicted operator is still corrected."""
        self._is_checking = self.recompute_check.is_on = False
        self._sampler.stand_down()

    def wants_a_sample(self, is_the_first: bool) -> bool:
        return self._num_samples_waiting < (_MOST_SAMPLES_WAITING if is_the_first else 1)

    def on_sample(self, sample: SavedCall, whence: Whence) -> None:
        self._num_samples_waiting += 1
        self._hand_over(Route.FLOAT64, sample, whence)

    def on_difference(self, route: Route, call: KeptCall, whence: Whence) -> None:
        """One case of an operator is tested at a time, for each route."""
        self._num_wrong += route is Route.REPEAT
        if time.monotonic() > self._no_case_until.get(kind := (str(call.operator), route), 0):
            self._no_case_until[kind] = float("inf")
            with unobserved():
                self._hand_over(route, call.whole(), whence)

    def _hand_over(self, route: Route, saved: SavedCall, whence: Whence) -> None:
        path, tensors = self._folder / f"{os.getpid()}-{next(self._numbers)}", [*saved.inputs, *saved.outputs]
        with path.open("wb") as file:
            file.writelines(map(memory_of, tensors))
        self.channel.send(
            "saved-call",
            route=route,
            file=path.name,
            description=saved.description,
            tensors=[(dtype_name(each), each.shape) for each in tensors],
            step=self._step,
            phase=whence.phase,
            source=whence.source,
            device=asdict(identify(whence.device)) if whence.device != self._device else None,
            place=whence.device.index if whence.core is None else whence.core,
        )

    def _on_recomputation(self, step: int, line: str, is_every_time: bool) -> None:
        self.channel.send("recomputed", step=step, source=line or None, is_every_time=is_every_time)
        self._focus_on("forward")

    def _begin_checks(self) -> None:
        def can_afford(part: str) -> bool:
            return self._spent[part] <= _SHARE_OF[part] * self._budget.own_seconds

        is_time = self._step - self._last_survey >= _FEWEST_STEPS_BETWEEN_SURVEYS and can_afford("survey")
        if is_time or not self._last_survey:
            self._last_survey = self._step
            self._sampler.begin_survey()
        else:
            self._sampler.begin_checks(self._budget.credit, self._focus if self._step < self._focus_until else "")
        recompute = self.recompute_check
        recompute.is_on = not recompute.is_muted and (recompute.is_urgent or can_afford(Check.RECOMPUTE))
        self._replicas.begin()

    def _finish_checks(self) -> float:
        """Returns the seconds that they took from the job, from their beginning."""
        with unobserved():
            kernels = self._hook_seconds + self._sampler.finish()
        recompute = self.recompute_check.finish(self._step)
        replicas = self._replicas.finish(_SHARE_OF[Check.REPLICAS] * self._budget.burst_seconds)
        self._spent.update({Check.RECOMPUTE: recompute, "survey": kernels if self._step == self._last_survey else 0})
        self._hook_seconds, self._sampler.is_updating = 0, False
        return kernels + recompute + replicas

    def _focus_on(self, what: str) -> None:
        self._focus, self._focus_until = what, self._step + _STEPS_OF_FOCUS

    def _obey(self, order: dict[str, Any]) -> None:
        match order["what"]:
            case "stop":
                _leave()
            case "judged":
                self._num_samples_waiting -= 1
            case "mute":
                self._sampler.mute(order["op"], *map(Route, order["routes"]))
            case "mute-replicas":
                self._replicas.is_muted = True
            case "focus":
                self._focus_on(order["op"])
            case "resume":
                self._no_case_until |= {(order["op"], route): time.monotonic() + order["seconds"] for route in Route}
            case "correct":
                for operator in (variants := self._corrector.variants_of(order["op"])):
                    self._sampler.mute(str(operator), *Route)
                self._corrector.add(variants, order["lead"])
                self.channel.send("correcting", op=order["op"], step=self._step + 1)

    def _cannot_correct(self, why: str) -> NoReturn:
        with suppress(OSError):
            self.channel.send("cannot-correct", why=why, step=self._step)
            self.channel.close()
        _leave()

    def _introduce(self) -> None:
        (rank, num_ranks), machine = rank_and_world(), describe_machine(self._device)
        machine.notes.extend(notes_on_digests(self._device))
        launch = process_as_launched(self._device, without=WATCH_VARIABLE)
        self.channel.send("hello", rank=rank, num_ranks=num_ranks, machine=asdict(machine), launch=launch)

    def _report(self, num_steps: int) -> None:
        sampler, budget, corrector, self._reported = self._sampler, self._budget, self._corrector, time.perf_counter()
        runs = {
            Check.REPEAT: sampler.runs[Route.REPEAT] + corrector.calls,
            Check.REROUTE: sampler.runs[Route.SHUFFLE],
            Check.RECOMPUTE: self.recompute_check.runs,
        }
        work = {
            "runs": runs,
            "wrong": {Check.REPEAT: self._num_wrong + corrector.corrected, Check.RECOMPUTE: self.recompute_check.wrong},
            "corrected": corrector.corrected,
            "job_seconds": budget.job_seconds,
            "own_seconds": budget.own_seconds,
            "checked_seconds": sampler.checked_seconds,
            "checkable_seconds": sampler.checkable_share * budget.job_seconds,
            "kernels": len(sampler.table.kernels),
            "kernels_checked": sum(bool(each.checks) for each in sampler.table.kernels.values()),
        }
        unseen = [*sampler.unchecked, *(["what torch.compile has fused"] if _has_compiled() else [])]
        free = None if self._device.type == "cpu" else gpu_module().mem_get_info(self._device)[0]
        self.channel.send("totals", steps=num_steps, work=work, unseen=unseen, free_bytes=free)


def _has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters.get("stats", {}).get("unique_graphs"))


def _leave() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(FAULTY_EXIT_CODE)
