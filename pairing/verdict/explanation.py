"""Why a side is accused, or nobody is, and what to do next. Each clause states only what was observed."""

from pairing.compare.mismatch import Divergence
from pairing.probe.keys import Role
from pairing.store.attribution import Attribution, Stage
from pairing.store.state import RunState
from pairing.verdict.arbitration import error_rate, has_differed, own_counts, sides_that_vary, sign_of_software
from pairing.verdict.causes import doubt_about_operators, have_equal_causes, may_be_rounding, unequal_causes
from pairing.verdict.evidence import (
    Culprit,
    evidence_of,
    gave_the_peers_value,
    odd_result_of,
    peer_of,
    sides_that_varied,
)

_CHECK = "find the cause with `pairing check`, then pair again"
_TRACE = "record this job on a third node, and pair again with --trace to learn which is wrong"


def count(how_many: int, noun: str, plural: str = "") -> str:
    return f"{how_many:,} {noun if how_many == 1 else plural or noun + 's'}"


def explain_accusation(culprit: Culprit) -> str:
    if not ((found := culprit.attribution) and found.operator):
        return culprit.evidence[0].statement
    ours, theirs = (error_rate(found, role, culprit.role) for role in (culprit.role, culprit.role.peer))
    where = f"the {culprit.role}" + ("" if culprit.core is None else f"'s core {culprit.core}")
    return (
        f"on equal inputs, {found.operator.name} was wrong in {ours.wrong:,} of {ours.runs:,} runs on {where}, "
        f"and in none of {theirs.runs:,} on the {culprit.role.peer}"
    )


def describe_progress(found: Attribution) -> str:
    if not found.operator:
        return "looking for the operator" + f", {count(found.block_tries, 'try', 'tries')}" * bool(found.block_tries)
    if found.stage is Stage.REPRODUCING:
        return f"writing a reproducer for {found.operator.name}"
    return f"testing {found.operator.name}, {_runs_on_each_side(found):,} runs"


def describe_outcome(found: Attribution) -> str:
    """Of one that has ended, and singles out nobody."""
    cut_off = "attribution was cut off" * (found.stage is Stage.CUT_OFF)
    return "; ".join(
        filter(None, [*dict.fromkeys([sign_of_software(found) or _what_recurred(found), found.obstacle]), cut_off])
    )


def _what_recurred(found: Attribution) -> str:
    runs = _runs_on_each_side(found)
    if not found.operator:
        return f"it was not reproduced in {count(found.block_tries, 'try', 'tries')}" * bool(found.block_tries)
    name = found.operator.name
    if not has_differed(found):
        alone = f", but that was not reproduced in {count(runs, 'try', 'tries')}" * bool(runs)
        return f"{name} once gave different results for equal inputs{alone}"
    for role in sides_that_vary(found):
        rate = error_rate(found, role, None)
        return f"{name} varied in {rate.wrong:,} of {rate.runs:,} runs on the {role}, too few to rule out chance"
    if len({own_counts(found, role).usual for role in Role}) == 1:
        return f"for equal inputs, {name} gives one result on each side with several threads, and the same with one"
    return f"for equal inputs, {name} gives one result on each side in {runs:,} runs, and no test shows which is right"


def _runs_on_each_side(found: Attribution) -> int:
    return min(own_counts(found, role).runs for role in Role)


def explain_divergence(state: RunState) -> tuple[str, str]:
    if state.findings.diagnoses:
        cause, source = state.findings.diagnoses[0].cause, state.findings.diagnoses[0].source
        if cause.confirmed:
            return cause.detail, cause.fix
        action = f"no cause is confirmed; start from {source or 'the first difference'}"
        return cause.detail if cause.kind == "unknown" else f"perhaps {cause.detail}", action
    if not state.is_pair:
        if sides_that_varied(state):
            return "this run does not repeat itself, so it is not deterministic", "find the cause with `pairing check`"
        action = "if the code is unchanged and passes `pairing check`, pair this node with a healthy one"
        return "the code, its inputs or the hardware has changed", action
    if state.findings.first and state.findings.first.mismatch.is_saved:
        return "all else agrees, and no probe shows how that was computed, so nobody is accused", _CHECK
    if found := state.findings.attributing:
        return f"attribution is under way: {describe_progress(found)}", "attribution is under way; wait for its verdict"
    if evidence := evidence_of(state):
        statements = "; but ".join({each.role: each.statement for each in evidence}.values())
        return f"{statements}; the evidence conflicts, so nobody is accused", "pair each node with a third"
    if not (divergence := state.findings.first):
        return "no probe that differed is on record, so nobody is accused", "pair them again"

    found = state.findings.first_attribution
    observed = [*unequal_causes(state, divergence), _repeatability(state, divergence)]
    why = "; ".join(filter(None, [*observed, describe_outcome(found) if found else "", "nobody is accused"]))
    if state.findings.vote and state.findings.vote.abstained:
        why += f" (the trace did not vote: {state.findings.vote.abstained})"
    action = _next_step(state, divergence)
    return f"{why}: {action}" if action == _TRACE else why, action


def _repeatability(state: RunState, divergence: Divergence) -> str:
    if len(varied := sides_that_varied(state)) == 2:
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
            doubt = doubt_about_operators(state, divergence)
            return f"the odd result was on the {replay.role}, {state.hosts(replay.role)}: {observed}, but {doubt}"
        return observed

    replays = {replay.role: replay for replay in state.findings.replays if replay.step == divergence.mismatch.step}
    match [role for role, replay in replays.items() if replay.times]:
        case [_, _] if have_equal_causes(state, divergence):
            return f"both repeat themselves, so the {'difference' if state.is_script else 'fault'} is repeatable"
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
    varied = sides_that_varied(state)
    if not have_equal_causes(state, divergence):
        return "give both nodes the same seeds, data and software, then pair again"
    if found := state.findings.first_attribution:
        if found.points_to_software:
            return _CHECK if state.is_script else "pair each node with a third"
        if sign_of_software(found):
            return "run that operator deterministically, or pair each node with a third"
        if sides_that_vary(found):
            return "pair again with a longer --attribution-budget"
        if found.differences and not state.findings.vote:
            return _TRACE
    if not state.is_script:
        return "pair each node with a third" if len(varied) == 2 or state.findings.vote else _TRACE
    if len(varied) == 1:
        return f"run `pairing check` on the {min(varied)}'s node, and pair the built-in job to test its hardware"
    return _CHECK if varied else "look for a setting or file that differs between the nodes, or pair each with a third"
