"""The rules of evidence: which side computed wrongly, if anything shows that, and how much of it can be named.

A node is accused only if the same computation, on the same bits, gave other bits, and a test singles out its side.
"""

from collections.abc import Iterator
from typing import Literal

from pairing.attribution.attributions import Attribution, attributions_of
from pairing.attribution.operator_tests import (
    devices_of,
    has_erred_again,
    lone_core,
    own_counts,
    sign_of_software,
    tests_against,
)
from pairing.builtin.job_workload import BuiltIn, StateChecked
from pairing.compare.mismatch import Divergence
from pairing.probe.keys import Phase, Role
from pairing.record import Fact
from pairing.store.events import Replayed
from pairing.store.findings import MANTISSA_BITS
from pairing.store.handshake import in_environment, share_a_machine
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit, Evidence

_VOTES = ("other-devices", "trace")
_FEWEST_ROUNDED = 16


class Voted(Fact):
    """What a trace from a third machine made of the first divergence."""

    event: Literal["voted"] = "voted"
    against: Role | None = None
    abstained: str = ""


def evidence_of(state: RunState) -> list[Evidence]:
    """Those that decide. Arithmetic outranks a vote, since a majority can share a defect."""
    found = [*_from_operators(state), *_from_memory(state), *_from_replays(state), *_from_trace(state)]
    sides = {each.role for each in found if each.kind not in _VOTES}
    return [each for each in found if not sides or each.role in sides]


def side_at_fault(state: RunState) -> Role | None:
    sides = {each.role for each in evidence_of(state)}
    return min(sides) if len(sides) == 1 else None


def culprit_of(state: RunState) -> Culprit | None:
    """Nobody is named until the first attribution has ended, since it may yet point to software."""
    if ((first := attributions_of(state).first) and first.is_under_way) or not (role := side_at_fault(state)):
        return None
    evidence = evidence_of(state)
    found = next((each for each in attributions_of(state).all if erred_again(state, each, role)), None)
    hosts = {host for each in evidence if (host := _host_of(state, role, each.sources))}
    sources = {found.operator.rank} if found and found.operator else _narrowest_sources(evidence)
    lone = state.handshake.ranks[role].get(min(sources)) if len(sources) == 1 else None
    rank, device = (lone.rank, state.workload.device_in_question(lone)) if lone else (None, None)
    core = alone.core if found and (alone := lone_core(found, role)) else None
    if lone and found:  # A GPU's rank runs some operators on its CPU.
        ran_on = {each.device for each in devices_of(found, role) if each.is_own}
        device = next((each for each in (*lone.devices, *lone.host_devices) if each.id in ran_on), device)
        hosts.add(lone.host)
    seen_once = not found and _was_seen_once(state, evidence)
    node = state.started.node_names.get(role)
    return Culprit(role, tuple(sorted(hosts)), rank, device, core, tuple(evidence), seen_once, found, node)


def erred_again(state: RunState, found: Attribution, role: Role) -> bool:
    """Where each side steadily gives its own result, only a test or a vote on that mismatch says whose is wrong."""
    first, vote = state.findings.first, state.last(Voted)
    is_outvoted = first and vote and vote.against is role and first.mismatch.key == found.mismatch.key
    return has_erred_again(found, role) and bool(
        own_counts(found, role).varies or any(tests_against(found, role)) or is_outvoted
    )


def _narrowest_sources(evidence: list[Evidence]) -> set[int]:
    """Evidence that reaches a whole group says nothing against one that names a rank of it."""
    pinpointed = {min(each.sources) for each in evidence if len(each.sources) == 1}
    if len(pinpointed) == 1 and all(pinpointed <= each.sources for each in evidence):
        return pinpointed
    return {rank for each in evidence for rank in each.sources}


def peer_of(state: RunState, replay: Replayed) -> Replayed | None:
    """The other side's replay of the same step, if it ran."""
    others = (other for other in state.findings.replays if other.step == replay.step and other.role is not replay.role)
    return next((other for other in others if other.times), None)


def gave_the_peers_value(replay: Replayed, peer: Replayed) -> bool:
    """A run folder without checksums knows of nothing against it."""
    return not (replay.checksums and peer.checksums) or set(replay.checksums[1:]) == {peer.checksums[0]}


def _from_operators(state: RunState) -> Iterator[Evidence]:
    """Both sides ran them on the same inputs, so of the causes only the environment is left to be equal."""
    for found in attributions_of(state).all:
        if (operator := found.operator) and have_equal_environments(state):
            for role in Role:
                yield from (Evidence(kind, role, {operator.rank}, said) for kind, said in tests_against(found, role))


def _from_memory(state: RunState) -> Iterator[Evidence]:
    checks = state.all(StateChecked)
    for check in checks:
        peer = next((each for each in checks if each.step == check.step and each.role != check.role), None)
        for found in check.corrupted:
            if peer and found not in peer.corrupted:
                was = "its master's value" if found.part == "working weight" else "the digest that it took of it"
                statement = (
                    f"on the {check.role}'s rank {found.rank}, the {found.part} of {found.site} "
                    f"no longer has {was}, while the {peer.role}'s has"
                )
                yield Evidence("memory", check.role, BuiltIn(state).sources_of_corruption(found), statement)


def odd_result_of(state: RunState) -> Evidence | None:
    """Where a replay would convict a script's device, if only both sides were known to have run the same operators."""
    return None if evidence_of(state) else next((each for each, _ in _failures_to_repeat(state)), None)


def _from_replays(state: RunState) -> Iterator[Evidence]:
    for evidence, divergence in _failures_to_repeat(state):
        if not state.workload.doubt_about_operators(divergence):
            yield evidence


def _failures_to_repeat(state: RunState) -> Iterator[tuple[Evidence, Divergence]]:
    for replay in state.findings.replays:
        peer, divergence = peer_of(state, replay), state.findings.replayed_divergences.get(replay.step)
        if not (replay.unrepeated and replay.times and peer and divergence and _is_reliable(state, peer.role)):
            continue
        if may_be_rounding(state, divergence):
            continue
        if gave_the_peers_value(replay, peer) and have_equal_causes(state, divergence):
            times = f" {replay.times} times" if replay.times > 1 else ""
            statement = (
                f"the {replay.role} failed to repeat its own step {replay.step} "
                f"while the {peer.role} repeated its own{times}"
            )
            if replay.checksums:
                statement += f", and {'each' if times else 'its'} replay gave the {peer.role}'s value"
            sources = state.workload.sources_of(replay.role, divergence.mismatch, replay.unrepeated)
            yield Evidence("replay", replay.role, sources, statement), divergence


def _from_trace(state: RunState) -> Iterator[Evidence]:
    role, divergence = vote.against if (vote := state.last(Voted)) else None, state.findings.first
    if role and divergence and _is_reliable(state, role.peer) and have_equal_causes(state, divergence):
        statement = f"a stored trace agrees with the {role.peer} there, and outvotes the {role}"
        yield Evidence("trace", role, state.workload.sources_of(role, divergence.mismatch, divergence.ranks), statement)


def _is_reliable(state: RunState, role: Role) -> bool:
    """Whether a side's value can stand as the right one. A script that gives now one result, now another, has none."""
    if any(replay.flaky for replay in state.findings.replays) or any(map(sign_of_software, attributions_of(state).all)):
        return False
    return role not in state.findings.sides_that_varied and not any(
        own_counts(each, role).varies for each in attributions_of(state).all
    )


def _host_of(state: RunState, role: Role, ranks: set[int]) -> str | None:
    """The one host that all of these ranks are on."""
    first, *others = (state.handshake.ranks[role].get(rank) for rank in ranks)
    if first and all(each and each.host == first.host and share_a_machine(each, first) is not False for each in others):
        return first.host
    return None


def _was_seen_once(state: RunState, evidence: list[Evidence]) -> bool:
    kinds = [each.kind for each in evidence]
    if "trace" in kinds and any(replay.times for replay in state.findings.replays) and "replay" not in kinds:
        return False  # Its replay was wrong too.
    if not state.workload.replays_in_place:  # However many mismatches followed, one launch had them all.
        return True
    if state.findings.steps_mismatched > 1 or kinds.count("replay") > 1:
        return False
    return "memory" in kinds or not state.findings.isolates_errors or state.findings.mismatched_overall().tensors == 1


def have_equal_environments(state: RunState) -> bool:
    return not state.handshake.differences(in_environment).keys() - {"command"}


def have_equal_causes(state: RunState, divergence: Divergence) -> bool:
    """Until all that fed a differing tensor is known to be equal, the difference may be software or data."""
    return not unequal_causes(state, divergence) and have_equal_environments(state)


def may_be_rounding(state: RunState, divergence: Divergence) -> bool:
    """Many elements, each a little off: a script's first launch may have autotuned its way to another kernel."""
    difference = divergence.mismatch.difference
    if state.workload.is_deterministic or not difference or difference.dtype not in MANTISSA_BITS:
        return False
    is_widespread = difference.elements > max(_FEWEST_ROUNDED, difference.size // 100)
    is_small = difference.severity is not None and difference.severity < 2 ** (-MANTISSA_BITS[difference.dtype] / 2)
    return is_widespread and is_small and not (difference.non_finite or difference.zeroed)


def unequal_causes(state: RunState, divergence: Divergence) -> list[str]:
    """In words, and apart from the environment."""
    mismatch, found = divergence.mismatch, list(dict.fromkeys(state.workload.unequal_causes(divergence)))
    if mismatch.phase is not Phase.INPUT or mismatch.only_on:
        return found
    if mismatch.is_received:
        return ["that came from another rank, which was not seen to differ", *found]
    return ["that is an input, so their data differ", *found]
