"""A script cannot replay a step, so it is launched again up to there. Pairs and `verify` both do that here."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from pairing.compare.replay import Attempt, Replay
from pairing.operators.logged import target_file
from pairing.script.launch.instruments import Compiled, LaunchOptions, Pin, Tracing
from pairing.script.launch.runner import Outcome

Launch = Callable[[LaunchOptions], Outcome]


def as_rerun(options: LaunchOptions, last_step: int) -> LaunchOptions:
    """What earlier launches wrote is hidden, so that a script that resumes starts where it did the first time."""
    rerun = options.up_to(last_step).with_pins(names=[Pin.LEFTOVER])
    return replace(rerun, saving=replace(options.saving, files=[]), joins_a_pair=False)


def replay_launch(first: Outcome, step: int, ordinals: Mapping[int, int], times: int, launch: Launch) -> Replay | str:
    """Up to each rank's probe of that step. If a launch fails, it gives how."""
    replay, failure = Replay(first.by_rank(), step, ordinals), ""

    def launch_again() -> Attempt | None:
        nonlocal failure
        again = launch(_as_attempt(as_rerun(first.options, step), len(replay.differences) + 1))
        if again.failure or again.by_rank().keys() != first.by_rank().keys():
            failure = again.detail or "ran other processes than its first launch"
        return None if failure else again.by_rank()

    replay.run(launch_again, times)
    return failure or replay


def launch_for_attribution(first: Outcome, step: int, ordinals: Mapping[int, int], attempt: int, launch: Launch) -> str:
    """One launch finds each rank's block. Another keeps its inputs, and stays to be asked. Gives how they failed."""
    targets = [[0, rank, step, ordinal] for rank, ordinal in ordinals.items()]
    logged = _as_attempt(as_rerun(first.options, step), attempt).with_pins(compiled=Compiled.EAGER_FROM_OUTSIDE)
    logged = replace(logged, follows_lineage=False)
    found = launch(replace(logged, tracing=Tracing(targets)))  # It is killed once it has come to the probe.
    if found.failure and not any(target_file(found.folder, rank).exists() for rank in ordinals):
        return found.detail
    return launch(replace(logged, tracing=Tracing(targets, keep_block_of=str(found.folder)))).detail


def _as_attempt(options: LaunchOptions, attempt: int) -> LaunchOptions:
    return replace(options, faults=replace(options.faults, attempt=attempt))
