"""What a reader must know beside the verdict, though only `--strict` lets it change that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, cast

from pairing.config.comparison import Allowable
from pairing.store.diagnoses import Diagnosed, Flawed, Warned
from pairing.store.events import Failed, Struck
from pairing.store.handshake import share_a_device, share_a_machine
from pairing.store.state import RunState

HARDWARE_LOGS = "its hardware logs (dmesg, Xid and ECC errors)"


@dataclass(frozen=True)
class RunWarning:
    kind: Literal["same-device", "side-failed", "unmatched-probes", "shared-generator", "never-struck", Allowable]
    detail: str
    source: str | None = None
    """A line of the user's script."""


def deciding_flaws(state: RunState) -> list[Flawed]:
    """The others are warnings: they are allowed, a mismatch decides, or a recording has no verdict to give."""
    flaws = state.findings.flaws if state.compares and not state.findings.first else []
    return [each for each in flaws if each.cause.kind not in state.job.allow]


def causes_of(state: RunState) -> Sequence[Diagnosed]:
    """What a view shows as the causes of a script's verdict."""
    return state.findings.diagnoses or deciding_flaws(state)


def warnings_about_the_script(state: RunState) -> list[RunWarning]:
    flaws = (each for each in state.findings.flaws if each not in deciding_flaws(state))
    return [
        *_unmatched_probes(state),
        *(
            RunWarning(cast(Allowable, each.cause.kind), f"{each.cause.detail}; {each.cause.fix}", each.source)
            for each in flaws
        ),
        *(RunWarning(each.kind, each.detail, each.source) for each in state.all(Warned)),
    ]


def shared_hardware(state: RunState, both: str) -> Iterator[RunWarning]:
    pairs = state.handshake.rank_pairs()
    if devices := dict.fromkeys(ours.device.id for ours, theirs in pairs if share_a_device(ours, theirs)):
        detail = f"{both} ran on the same device, {'; '.join(devices)}, so a fault that strikes both alike cannot show"
        yield RunWarning("same-device", detail)
    elif any(share_a_machine(*pair) for pair in pairs):
        detail = f"{both} ran on separate devices of one machine, so a fault in what those share may not show"
        yield RunWarning("same-device", detail)


def faults_that_never_struck(state: RunState) -> Iterator[RunWarning]:
    if state.ended and not state.ended.cut_short and (reports := state.all(Struck)):
        struck = {place for each in reports for place in each.faults}
        for spec in (spec for place, spec in enumerate(state.job.inject) if place not in struck):
            yield RunWarning("never-struck", f"--inject {spec} was never seen to change a value, so it tested nothing")


def describe_side(state: RunState, failed: Failed) -> str:
    ranks = state.handshake.ranks[failed.role]
    if failed.rank is not None and (joined := ranks.get(failed.rank)):
        host = state.hosts(failed.role) if state.started.node_names else joined.host
        return f"the {failed.role} (rank {joined.rank} on {host}, {joined.device.id})"
    devices = "; ".join(dict.fromkeys(each.device.id for each in ranks.values()))
    return f"the {failed.role} ({state.hosts(failed.role)}, {devices})" if ranks else f"the {failed.role}"


def advice_on_a_lone_crash(failed: Failed) -> str | None:
    if failed.peer == "passed":
        return f"the {failed.role} alone failed; read {HARDWARE_LOGS}"
    if failed.peer == "unfinished":
        return f"only the {failed.role} was seen to fail; read its output, and {HARDWARE_LOGS}"
    return None


def _unmatched_probes(state: RunState) -> Iterator[RunWarning]:
    for step, (role, site, tensors) in state.findings.unmatched.values():
        detail = (
            f"only the {state.kind.name_of(role)} has {tensors:,} of its tensors, from calls without gradients, "
            f"recomputations or code that the other compiled, so those were not compared; "
            f"the first is at step {step}, {site}"
        )
        yield RunWarning("unmatched-probes", detail)
