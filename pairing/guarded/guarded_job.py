"""One guarded job: what a loop of the user's own and a framework's callback have in common."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from pairing.guarded.loop_stepper import LoopStepper
from pairing.guarded.options import GuardOptions
from pairing.guarded.run_log import RunLog
from pairing.guarded.step_record import Pass
from pairing.guarded.user_loop import UserLoop
from pairing.guards.alarms import Alarm
from pairing.probe.tap import Tap

_FORMAT = 1


class GuardedJob:
    """Each step is `begin_step`, then `add` for each pass that the caller runs, then `end_step`."""

    def __init__(self, loop: UserLoop, options: GuardOptions) -> None:
        if len(set(loop.of_all_ranks((options.guards, options.snapshot_every)))) > 1:
            raise ValueError("the ranks were given different guards, or another snapshot_every; give all the same")
        self.loop, self.steps_done, self.alarms = loop, 0, list[Alarm]()
        self._log = RunLog(options.out, options.guards, loop)
        self.folder: Path = self._log.folder
        self._stepper, self._computing = LoopStepper(loop, options, self.folder), ExitStack()
        self.is_in_a_step = False

    def begin_step(self) -> None:
        self.abandon_step()
        step, self.is_in_a_step = self.steps_done + 1, True
        self._record = self.loop.begin_step(step, self._stepper.oldest_step)
        self._attempt = self._stepper.begin(self.loop, step, Tap())
        self._computing.enter_context(self.loop.computing(step, self._attempt.tap))

    def add(self, each: Pass) -> Pass:
        """Before it is run."""
        self._record.passes.append(each)
        return each

    def abandon_step(self) -> None:
        self._computing.close()
        self.is_in_a_step = False

    def end_step(self) -> tuple[float, bool]:
        """This rank's loss, and whether the batch is skipped."""
        self.abandon_step()
        loop, stepper, step = self.loop, self._stepper, self.steps_done + 1
        self._attempt.gradients = loop.gradients(self._attempt.tap)
        kept = stepper.settle(loop, self._attempt)
        stepper.apply(loop, step, kept.gradients, Tap())
        kept.gradients.shards.clear()
        if is_skipped := any(each.batch_skipped for each in stepper.alarms):
            loop.buffers.put_back()
            loop.drop_gradients()
        self.steps_done = step
        self.alarms += stepper.alarms
        self._log.record_step(step, kept.totals.loss, stepper.alarms)
        self._log.record(stepper.findings)
        stepper.findings.clear()
        return kept.gradients.loss.item(), is_skipped

    def state_dict(self) -> dict[str, str]:
        """One string, which any checkpoint format takes, and whose keys never change."""
        alarms = [each.model_dump(mode="json") for each in self.alarms]
        state = {"format": _FORMAT, "steps": self.steps_done, "guards": self._stepper.memory(), "alarms": alarms}
        return {"guarded": json.dumps(state)}

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        try:
            state = json.loads(state_dict["guarded"])
            if state["format"] > _FORMAT:
                raise ValueError("it is from a newer Pairing")
            alarms, steps = list(map(Alarm.model_validate, state["alarms"])), int(state["steps"])
            self._stepper.recall(state["guards"])
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"this is not what the guards' state_dict() gave ({error!r:.200})") from error
        self.steps_done, self.alarms[:] = steps, alarms

    def close(self, error: BaseException | None = None) -> None:
        self.abandon_step()
        self.loop.modules.remove()
        self._log.close(error)
