"""What a reader must know beside the verdict, though only `--strict` lets it change that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, cast

from pairing.config.job import Allowable
from pairing.errors import Failure
from pairing.store.events import Diagnosed, Failed, Flawed, RunKind
from pairing.store.handshake import share_a_device, share_a_machine
from pairing.store.state import RunState
from pairing.store.sweep import Sweep

HARDWARE_LOGS = "its hardware logs (dmesg, Xid and ECC errors)"


@dataclass(frozen=True)
class RunWarning:
    kind: Literal["same-device", "side-failed", "unmatched-probes", Allowable]
    detail: str
    source: str | None = None
    """A line of the user's script."""


def warnings_of(state: RunState) -> list[RunWarning]:
    if state.sweep:
        return list(_nodes_on_one_machine(state.sweep))
    return [*_shared_hardware(state), *_failures(state), *warnings_about_the_script(state)]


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
        *(RunWarning(each.kind, each.detail, each.source) for each in state.findings.warnings),
    ]


def sides_share_a_device(state: RunState) -> bool:
    """A check is of software, and runs on one device by design."""
    return state.kind is not RunKind.CHECK and any(share_a_device(*pair) for pair in state.handshake.rank_pairs())


def describe_failure(state: RunState, failed: Failed) -> str:
    ranks = state.handshake.ranks[failed.role]
    if state.kind is not RunKind.TRAIN and not state.is_pair:
        who = "the command"
    elif failed.rank is not None and (joined := ranks.get(failed.rank)):
        who = f"the {failed.role} (rank {joined.rank} on {joined.host}, {joined.device.id})"
    elif ranks:
        devices = "; ".join(dict.fromkeys(each.device.id for each in ranks.values()))
        who = f"the {failed.role} ({state.hosts(failed.role)}, {devices})"
    else:
        who = f"the {failed.role}"
    return f"{who} {failed.detail.rstrip('.')}"


def advice_on_a_lone_crash(failed: Failed) -> str | None:
    if failed.peer == "passed":
        return f"the {failed.role} alone failed; read {HARDWARE_LOGS}"
    if failed.peer == "unfinished":
        return f"only the {failed.role} was seen to fail; read its output, and {HARDWARE_LOGS}"
    return None


def _shared_hardware(state: RunState) -> Iterator[RunWarning]:
    both = "both sides" if state.is_pair else "the trace and this run"
    if sides_share_a_device(state):
        devices = dict.fromkeys(
            ours.device.id for ours, theirs in state.handshake.rank_pairs() if share_a_device(ours, theirs)
        )
        detail = f"{both} ran on the same device, {'; '.join(devices)}, so a fault that strikes both alike cannot show"
        yield RunWarning("same-device", detail)
    elif state.kind is not RunKind.CHECK and any(share_a_machine(*pair) for pair in state.handshake.rank_pairs()):
        detail = f"{both} ran on separate devices of one machine, so a fault in what those share may not show"
        yield RunWarning("same-device", detail)


def _nodes_on_one_machine(sweep: Sweep) -> Iterator[RunWarning]:
    for group in sweep.groups.values():
        systems = Counter(each.boot_id or each.name for node in group if (each := node.ranks[0].system))
        if (most := max(systems.values(), default=0)) > 1:
            who = f"{most:,} of the {len(group):,} nodes that voted" + ", counting the trace," * (
                group[0] is sweep.trace
            )
            yield RunWarning(
                "same-device", f"{who} ran on one machine, so a fault that strikes it all alike cannot show"
            )


def _failures(state: RunState) -> Iterator[RunWarning]:
    for failed in filter(None, [*state.interruptions, state.failure] if state.is_pair else []):
        if failed.failure is not Failure.USAGE and failed.peer != "failed":
            when = "" if failed is state.failure else "before the run resumed, "
            advice = advice_on_a_lone_crash(failed)
            yield RunWarning(
                "side-failed", when + describe_failure(state, failed) + (f". So {advice}" if advice else "")
            )
    for replay in state.findings.replays:
        if replay.failure:
            yield RunWarning("side-failed", f"the {replay.role}'s rerun {replay.failure}")


def _unmatched_probes(state: RunState) -> Iterator[RunWarning]:
    for step, (role, site, tensors) in state.findings.unmatched.values():
        detail = (
            f"only the {state.kind.name_of(role)} has {tensors:,} of its tensors, from calls without gradients or "
            f"from recomputations, so those were not compared; the first is at step {step}, {site}"
        )
        yield RunWarning("unmatched-probes", detail)
