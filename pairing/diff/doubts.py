"""What could make two blocks differ beyond rounding though neither has a bug. Such a site is at worst unclear."""

from collections.abc import Container, Mapping

from pairing.diff.diff_events import Doubt
from pairing.diff.graph import Block, Node, NodeKind
from pairing.probe.keys import Role

_OWN_OPERATORS = "compare each command with one that uses only torch's own operators"
UNFAITHFUL = Doubt("its operators, run again in float64, do not give what the side itself computed", _OWN_OPERATORS)
OVERFLOW = Doubt("it is not finite on one side, as when float16 overflows", "give both GradScalers a lower init_scale")

ROUNDED_TO_INTEGERS = Doubt("it holds integers that follow from rounded values", "run both sides in the same precision")


def misaligned(tensor: Node, how: str) -> Doubt:
    """The suspect was then overwritten with values that do not fit it, so later sites prove nothing either."""
    return Doubt(f"{tensor.text} {how}", "use the same order on both sides")


def doubt_about(
    blocks: Mapping[Role, Block], taped: Role, wavered: Container[int], shared: Container[str]
) -> Doubt | None:
    """`wavered` has the taped side's choices that rounding could change, and `shared` the weights that both have."""
    return (
        _unequal_draws(blocks)
        or _unshared_weights(blocks, shared)
        or _unseen_code(blocks[taped], taped)
        or _near_ties(blocks[taped], wavered)
    )


def lone_draw(blocks: Mapping[Role, Block]) -> str:
    """For a difference that is in no doubt."""
    drawn = [(role, node) for role, block in blocks.items() for node in _draws(block)[:1]]
    return f"only the {drawn[0][0]} has {_kind_of_draw(drawn[0][1])} here" if len(drawn) == 1 else ""


def _draws(block: Block) -> list[Node]:
    return [node for node in block.nodes.values() if node.draws]


def _kind_of_draw(node: Node) -> str:
    return "dropout" if "dropout" in node.text or "bernoulli" in node.text else "a random draw"


def _unequal_draws(blocks: Mapping[Role, Block]) -> Doubt | None:
    """Those that the suspect could take over are probes, and so lie in no block."""
    ours, theirs = (_draws(blocks[role]) for role in Role)
    if [(each.text, each.draws) for each in ours] == [(each.text, each.draws) for each in theirs]:
        return None
    if not all(_draws(block) or block.unseen for block in blocks.values()):
        return None
    kind = _kind_of_draw([*ours, *theirs][0])
    return Doubt(f"{kind} draws differently on the two sides", "turn that off on both sides")


def _unshared_weights(blocks: Mapping[Role, Block], shared: Container[str]) -> Doubt | None:
    """On one side alone, such a weight is the difference. On both, it may be the same one under another name."""
    own = [[each.text for each in blocks[role].of_kind(NodeKind.WEIGHT) if each.text not in shared] for role in Role]
    if not all(own):
        return None
    cause = f"each side uses weights that the other lacks, such as {own[0][0]} and {own[1][0]}"
    return Doubt(cause, "give those weights the same names and shapes on both sides")


def _unseen_code(block: Block, role: Role) -> Doubt | None:
    if not block.unseen:
        return None
    remedy = "put TORCHDYNAMO_DISABLE=1 in front of one command" if block.is_compiled else _OWN_OPERATORS
    return Doubt(f"the {role} computes it with {block.unseen[0].name}, which cannot be run in float64", remedy)


def _near_ties(block: Block, wavered: Container[int]) -> Doubt | None:
    """A pooled value hardly depends on which of two near equals is chosen, and its gradient is allowed for."""
    for number, node in block.nodes.items():
        if number in wavered and "pool" not in node.name:
            cause = f"{node.name} chooses between values that rounding could swap"
            return Doubt(cause, "make that choice with the same operator on both sides, outside compiled code")
    return None
