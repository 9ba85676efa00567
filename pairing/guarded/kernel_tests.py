"""Checks the kernels that a replay runs, as a watch does, and has attribution test one that fails."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from pairing.attribution.attributions import Attribution, IsolatedOperator
from pairing.attribution.conclusions import Conclusion
from pairing.attribution.investigation import Investigation
from pairing.attribution.progress import Progress, Steps, TesterId
from pairing.attribution.reproducer import next_folder
from pairing.attribution.requests import OperatorCase
from pairing.attribution.self_check import SelfCheck, SuspectCall, is_of_a_vetted_family
from pairing.attribution.tester import case_without_nans
from pairing.attribution.this_host import SECONDS_FOR_A_STAGE, Miscomputed, Place, ThisHost, as_stored
from pairing.compare.mismatch import Mismatch
from pairing.hardware.environment import where_it_computes
from pairing.hardware.inventory import host_name
from pairing.probe.collectives import Group
from pairing.sampling.sampler import Calls
from pairing.script.launch.instruments import OPTIONS_VARIABLE

log = logging.getLogger("pairing")
_MOST_TESTS = 3
"""Of one operator on one rank, while they come to nothing."""
_SECONDS_BETWEEN_POLLS = 0.2


class Tested(NamedTuple):
    """The same on every rank."""

    rank: int
    operator: str
    detail: str
    is_software: bool = False
    attribution: Attribution | None = None
    miscomputed: Miscomputed | None = None


class _CallInvestigation(Investigation[Place]):
    def __init__(self, here: ThisHost, suspect: SuspectCall, progress: Progress[Attribution]) -> None:
        places = here.places(suspect.operator.rank)
        super().__init__(*places, progress, is_intermittent=not suspect.elements, likely_core=suspect.whence.core)
        self._case = case_without_nans(suspect.call), suspect.operator

    def fetch(self, suspect: TesterId) -> Steps[tuple[OperatorCase, IsolatedOperator]]:
        yield from ()
        return self._case


class _HarmlessCheck(SelfCheck):
    def on_error(self, error: Exception) -> None:
        log.warning("a kernel could not be checked: %s: %s", type(error).__name__, error)


class KernelTests:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._suspect: SuspectCall | None = None
        self._tested: list[Tested] = []
        self.failed: tuple[int, str] | None = None
        """The rank and the operator of this alarm's first failed check."""

    def begin(self) -> None:
        self._suspect = self.failed = None

    @contextmanager
    def checking(self, calls: Calls, *, in_float64: bool) -> Iterator[None]:
        """Around one replay."""
        racing = {each.operator for each in self._tested if each.is_software}
        is_wanted = is_of_a_vetted_family if calls == "first" else lambda name: name not in racing
        check = _HarmlessCheck(self._device, self._group.rank, calls, is_wanted)
        try:
            yield
        except BaseException:
            check.abandon()
            raise
        check.stop()
        self._suspect = self._suspect or check.varied() or (check.beyond_rounding() if in_float64 else None)
        names = self._group.gather_objects(self._suspect and self._suspect.operator.name, self._device)
        self.failed = self.failed or next(((rank, name) for rank, name in enumerate(names) if name), None)

    def test(self, step: int, folder: Path) -> tuple[Tested | None, bool]:
        """What is known of the kernel that failed, and whether that is new."""
        if not self.failed:
            return None, False
        rank, suspect, self._suspect = self.failed[0], self._suspect, None
        earlier = [each for each in self._tested if (each.rank, each.operator) == self.failed]
        if earlier and (earlier[-1].miscomputed or len(earlier) == _MOST_TESTS):
            return earlier[-1], False
        with ThreadPoolExecutor(1) as pool:
            testing = (
                [pool.submit(self._prepare(suspect, step, folder))] if suspect and rank == self._group.rank else []
            )
            # The others must not wait in one collective for so long that it times out.
            while self._group.gather_integers([bool(wait(testing, 0).not_done)], self._device).any():
                time.sleep(_SECONDS_BETWEEN_POLLS)
        tested = self._group.gather_objects(testing[0].result() if testing else None, self._device)[rank]
        assert tested
        self._tested.append(tested)
        return tested, True

    def _prepare(self, suspect: SuspectCall, step: int, folder: Path) -> Callable[[], Tested]:
        """All that touches the device is done now, in the job's own thread."""
        rank, name, whence = suspect.operator.rank, suspect.operator.name, suspect.whence
        stored = [each.attribution for each in self._tested if each.attribution]
        mismatch = Mismatch(step=step, ordinal=0, rank=rank, phase=whence.phase, site=name)
        start = Attribution(number=len(stored) + 1, mismatch=mismatch, ranks=(rank,))
        here = ThisHost.model_validate(where_it_computes(whence.device, without=OPTIONS_VARIABLE))
        investigation = _CallInvestigation(here, suspect, Progress(start, lambda _: None, SECONDS_FOR_A_STAGE))
        concluded: list[tuple[Conclusion, Miscomputed]] = []

        def on_conclusion(conclusion: Conclusion) -> Path:
            concluded.append((conclusion, here.miscomputed(host_name(), investigation, conclusion)))
            with suppress(OSError):  # On another node than rank 0's, the run folder may be missing.
                folder.mkdir(parents=True, exist_ok=True)
            return folder / next_folder(stored, start.number)

        def run() -> Tested:
            here.investigate(investigation, on_conclusion)
            if not concluded:
                return Tested(rank, name, investigation.obstacle)
            ((conclusion, miscomputed),) = concluded
            if not conclusion.is_miscomputed:
                return Tested(rank, name, conclusion.detail, is_software=conclusion.outcome == "software")
            found = as_stored(investigation.progress.found, conclusion)
            return Tested(rank, name, miscomputed.detail, attribution=found, miscomputed=miscomputed)

        return run
