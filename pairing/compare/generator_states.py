"""A generator's state as it is stored, and how two of them differ, in words.

It is `SEED:BLOCK+POSITION`, with no seed where that is not known, or empty if it has not been drawn from. A Mersenne
Twister hands out a block of 624 words, one after another, and then makes the next block.
"""

import re

TORCH, PYTHON, NUMPY = "torch's generator", "Python's generator", "NumPy's generator"
_STATE = re.compile(r"(?P<seed>\d*):(?P<block>\w*)(?:\+(?P<position>\d+))?.*")
# A float64 or an int64 takes two.
_MOST_WORDS_IN_A_DRAW = 2


def have_other_seeds(ours: str, theirs: str) -> bool | None:
    """None where that is not known."""
    if not ((one := _STATE.fullmatch(ours)) and (other := _STATE.fullmatch(theirs))):
        return None
    if one["seed"] and other["seed"]:
        return one["seed"] != other["seed"]
    return False if one["block"] == other["block"] else None


def describe_difference(ours: str, theirs: str, our_name: str, their_name: str) -> str:
    if not ((one := _STATE.fullmatch(ours)) and (other := _STATE.fullmatch(theirs))):
        return f"only the {our_name if ours else their_name} has drawn from it"
    if (are_other := have_other_seeds(ours, theirs)) is None:
        return "another seed, or an extra draw on one side"
    if are_other:
        return f"seed {one['seed']} against {other['seed']}"
    if one["block"] != other["block"] or not (words := int(other["position"] or 0) - int(one["position"] or 0)):
        return "the same seed, so one side has made an extra draw or loaded another state"
    distance = "one draw" if abs(words) <= _MOST_WORDS_IN_A_DRAW else f"{abs(words):,} random words"
    where = f"position {other['position']} against {one['position']}"
    return f"the {their_name} is {distance} {'ahead' if words > 0 else 'behind'}, at {where}"
