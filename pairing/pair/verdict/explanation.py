"""Why a side is accused, or nobody is, and what to do next. Each clause states only what was observed."""

from pairing.attribution.attributions import attributions_of
from pairing.attribution.in_words import describe_outcome, describe_progress
from pairing.attribution.operator_tests import error_rate, sides_that_vary, sign_of_software
from pairing.compare.mismatch import Divergence
from pairing.pair.verdict.equal_causes import have_equal_causes, may_be_rounding, unequal_causes
from pairing.pair.verdict.evidence import Voted, evidence_of, gave_the_peers_value, odd_result_of, peer_of
from pairing.probe.keys import Role
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit

_CHECK = "find the cause with `pairing check`, then pair again"
_TRACE = "record this job on a third node, and pair again with --trace to learn which is wrong"


def explain_accusation(culprit: Culprit) -> str:
    if not ((found := culprit.attribution) and found.operator):
        return culprit.evidence[0].statement
    ours, theirs = (error_rate(found, role, culprit.role) for role in (culprit.role, culprit.role.peer))
    where = f"the {culprit.role}" + ("" if culprit.core is None else f"'s core {culprit.core}")
    return (
        f"on equal inputs, {found.operator.name} was wrong in {ours.wrong:,} of {ours.runs:,} runs on {where}, "
        f"and in none of {theirs.runs:,} on the {culprit.role.peer}"
    )


def explain_divergence(state: RunState) -> tuple[str, str]:
    if state.findings.first and state.findings.first.mismatch.is_saved:
        return "all else agrees, and no probe shows how that was computed, so nobody is accused", _CHECK
    if found := attributions_of(state).under_way:
        return f"attribution is under way: {describe_progress(found)}", "attribution is under way; wait for its verdict"
    if evidence := evidence_of(state):
        statements = "; but ".join({each.role: each.statement for each in evidence}.values())
        return f"{statements}; the evidence conflicts, so nobody is accused", "pair each node with a third"
    if not (divergence := state.findings.first):
        return "no probe that differed is on record, so nobody is accused", "pair them again"

    found = attributions_of(state).first
    observed = [*unequal_causes(state, divergence), _repeatability(state, divergence)]
    why = "; ".join(filter(None, [*observed, describe_outcome(found) if found else "", "nobody is accused"]))
    if (vote := state.last(Voted)) and vote.abstained:
        why += f" (the trace did not vote: {vote.abstained})"
    action = _next_step(state, divergence)
    return f"{why}: {action}" if action == _TRACE else why, action


def _repeatability(state: RunState, divergence: Divergence) -> str:
    if len(varied := state.findings.sides_that_varied) == 2:
        return "neither repeats itself, as when the job or its software is not deterministic"
    if varied:
        replay = next(each for each in state.findings.replays if each.unrepeated or each.flaky)
        observed = f"the {replay.role} did not repeat its step {replay.step}"
        if not (peer := peer_of(state, replay)):
            return f"{observed}, and the {replay.role.peer} was not replayed"
        observed += f" while the {peer.role} repeated its own {peer.times} of {peer.times} times"
        if not gave_the_peers_value(replay, peer):
            return f"{observed}, but its replays did not all give the {peer.role}'s value"
        if replay.flaky:
            return f"{observed}, but its reruns took another path or gave several results, as software does"
        if may_be_rounding(state, divergence):
            return f"{observed}, but the difference is as small and widespread as another kernel's rounding"
        if odd_result_of(state):
            doubt = state.workload.doubt_about_operators(divergence)
            return f"the odd result was on the {replay.role}, {state.hosts(replay.role)}: {observed}, but {doubt}"
        return observed

    replays = {replay.role: replay for replay in state.findings.replays if replay.step == divergence.mismatch.step}
    match [role for role, replay in replays.items() if replay.times]:
        case [_, _] if have_equal_causes(state, divergence):
            what = "fault" if state.workload.is_deterministic else "difference"
            return f"both repeat themselves, so the {what} is repeatable"
        case [_, _]:
            return "both repeat themselves"
        case [role]:
            return f"the {role} repeats itself, and {_lack_of_a_replay(state, role.peer)}"
    return _lack_of_a_replay(state, None)


def _lack_of_a_replay(state: RunState, role: Role | None) -> str:
    if failed := [replay for replay in state.findings.replays if replay.failure and role in (None, replay.role)]:
        return " and ".join(f"the {replay.role}'s rerun {replay.failure}" for replay in failed)
    if state.failure or not state.ended:
        return "no replay of it has finished"
    return f"{f'the {role}' if role else 'it'} was not replayed"


def _next_step(state: RunState, divergence: Divergence) -> str:
    varied = state.findings.sides_that_varied
    if not have_equal_causes(state, divergence):
        return "give both nodes the same seeds, data and software, then pair again"
    if found := attributions_of(state).first:
        if found.points_to_software:
            return "pair each node with a third" if state.workload.is_deterministic else _CHECK
        if sign_of_software(found):
            return "run that operator deterministically, or pair each node with a third"
        if sides_that_vary(found):
            return "pair again with a longer --attribution-budget"
        if found.differences and not state.last(Voted):
            return _TRACE
    if state.workload.is_deterministic:
        return "pair each node with a third" if len(varied) == 2 or state.last(Voted) else _TRACE
    if len(varied) == 1:
        return f"run `pairing check` on the {min(varied)}'s node, and pair the built-in job to test its hardware"
    return _CHECK if varied else "look for a setting or file that differs between the nodes, or pair each with a third"
