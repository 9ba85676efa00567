"""How far an attribution has got, and what it saw if it singles out nobody."""

from pairing.attribution.attributions import Attribution, Stage
from pairing.attribution.operator_tests import error_rate, has_differed, own_counts, sides_that_vary, sign_of_software
from pairing.probe.keys import Role
from pairing.text import count


def describe_progress(found: Attribution) -> str:
    if not found.operator:
        return "looking for the operator" + (
            f", {count(found.block_tries, 'try', 'tries')}" if found.block_tries else ""
        )
    if found.stage is Stage.REPRODUCING:
        return f"writing a reproducer for {found.operator.name}"
    return f"testing {found.operator.name}, {_runs_on_each_side(found):,} runs"


def describe_outcome(found: Attribution) -> str:
    """Of one that has ended, and singles out nobody."""
    cut_off = "attribution was cut off" if found.stage is Stage.CUT_OFF else ""
    return "; ".join(
        filter(None, [*dict.fromkeys([sign_of_software(found) or _what_recurred(found), found.obstacle]), cut_off])
    )


def _what_recurred(found: Attribution) -> str:
    runs = _runs_on_each_side(found)
    if not found.operator:
        return f"it was not reproduced in {count(found.block_tries, 'try', 'tries')}" if found.block_tries else ""
    name = found.operator.name
    if not has_differed(found):
        alone = f", but that was not reproduced in {count(runs, 'try', 'tries')}" if runs else ""
        return f"{name} once gave different results for equal inputs{alone}"
    for role in sides_that_vary(found):
        rate = error_rate(found, role, None)
        return f"{name} varied in {rate.wrong:,} of {rate.runs:,} runs on the {role}, too few to rule out chance"
    if len({own_counts(found, role).usual for role in Role}) == 1:
        return f"for equal inputs, {name} gives one result on each side with several threads, and the same with one"
    return f"for equal inputs, {name} gives one result on each side in {runs:,} runs, and no test shows which is right"


def _runs_on_each_side(found: Attribution) -> int:
    return min((own_counts(found, each.role).runs for each in found.tries), default=0)
