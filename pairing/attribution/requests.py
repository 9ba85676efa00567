"""What attribution asks a tester, and what the tester answers. All of it is data."""

from typing import Annotated, Any, Self

from pydantic import Field

from pairing.compare.mismatch import Difference, Mismatch
from pairing.operators.blocks import Block
from pairing.operators.description import OperatorCall, Shuffled
from pairing.record import Record

_SECONDS_OF_SLACK = 30


class Parcel(Record):
    tensors: bytes = Field(default=b"", exclude=True, repr=False)
    """As safetensors. They travel beside the JSON."""

    @property
    def longest_silence(self) -> float:
        """The seconds that a rank may take over this request before it seems stuck."""
        return float(getattr(self, "seconds", 0)) + _SECONDS_OF_SLACK

    def pack(self) -> tuple[bytes, bytes]:
        return f"{type(self).__name__} {self.model_dump_json()}".encode(), self.tensors

    @classmethod
    def unpack(cls, text: bytes, tensors: bytes) -> Self:
        name, _, fields = text.partition(b" ")
        for kind in cls.__subclasses__():
            if kind.__name__.encode() == name:
                return kind.model_validate_json(fields).model_copy(update={"tensors": tensors})
        raise ValueError("it is no request of attribution, and no answer")


class Problem(Parcel):
    """The answer to any request that could not be met."""

    detail: str
    refused_by: str = ""
    """The operator, if it has no deterministic algorithm."""


class Capture(Parcel):
    """Compute a mismatch's tensor again, and log its block. Every rank takes part, for the sake of collectives."""

    mismatch: Mismatch
    chunk: int = 0
    """Of the built-in job's state, for a mismatch in its update."""
    is_wanted: bool = True


class Captured(Parcel):
    block: Block | None = None
    digest: int = 0
    """Of the tensor, as its probe would have it."""
    has_inputs: bool = False
    num_chunks: int = 1


class SendBlock(Parcel):
    pass


class BlockInputs(Parcel):
    """An answer, and then a request to load it."""

    block: Block


class SendOperator(Parcel):
    position: int | None = None
    """In the block. With none, the operator that is loaded."""


class OperatorCase(Parcel):
    """One call with its inputs: all that arbitration needs. An answer, and then a request to load it."""

    call: OperatorCall


class RawCall(Parcel):
    """A call as a job saved it: the bytes of its inputs, and then of any outputs that are to be judged.

    A tester's process answers with an `OperatorCase`, or with `Bounds`.
    """

    description: dict[str, Any]
    layouts: list[tuple[str, list[int]]]
    """The type and shape of each tensor."""
    is_to_be_judged: bool


class HasNans(Parcel):
    """In place of `Bounds`, for a call whose inputs already do."""


class VaryInputs(Parcel):
    """Go on with other inputs to the operator. Both sides make the same ones."""

    is_random: bool
    longest: int | None
    """No dimension is to be longer."""


class Loaded(Parcel):
    kernels: list[str] = Field(default_factory=list)
    """Those that a GPU launched for the operator."""


class Repeat(Parcel):
    """Run what is loaded this often, or for this long: on the rank's own device, and as often again on the others."""

    runs: Annotated[int, Field(ge=1)]
    seconds: float
    on_other_devices: bool = False
    held: tuple[str, ...] = ()
    """The GPUs of other ranks, which are asked for themselves."""
    core: int | None = None
    """One that has erred. It then counts as the rank's own device, and the rest as others."""
    is_deterministic: bool = True
    """With torch's deterministic algorithms."""


class Results(Record):
    device: str
    core: int | None
    threads: int
    is_own: bool
    counts: list[tuple[tuple[int, ...], int]]
    """Each result, as a digest for each operator, and how often it came."""


class Repeated(Parcel):
    results: list[Results]


class SendOutputs(Parcel):
    other_than: int | None = None
    """The digest of a result that is not wanted."""


class Outputs(Parcel):
    digest: int


class CompareOutputs(Parcel):
    """Compare the other side's outputs with the rank's own of this digest."""

    digest: int
    core: int | None
    shuffle_seconds: float | None
    """With none, nothing is shuffled."""


class Compared(Parcel):
    difference: Difference | None
    """Of the other side's outputs from the rank's own."""
    differing: list[str]
    """For each output, a bit for each element."""
    float64: tuple[int, int, float] | None
    """How many of its own elements, and of the other side's, lie beyond the rounding bound; and the result's norm."""
    shuffles: dict[str, Shuffled]


class CheckAlone(Parcel):
    """Judge one of the tester's own results in float64. With no digest, its first."""

    digest: int | None = None
    wants_bounds: bool = False


class Bounds(Parcel):
    """The answer, perhaps with the float64 result and its bounds as a reproducer takes them."""

    beyond: int | None
    """How many elements lie beyond their bound. None if float64 cannot tell."""
    far_beyond: int = 0


class RunReproducer(Parcel):
    """In a new process, on the loaded inputs and these right outputs."""

    description: str
    core: int | None
    seconds: float


class Exited(Parcel):
    code: int | None
    """None if it ran out of time."""
    in_a_new_process: bool = True
