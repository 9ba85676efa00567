from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("hello", "first", "messages", "received", "progress", "position")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    first: int
    messages: _containers.RepeatedScalarFieldContainer[bytes]
    received: int
    progress: int
    position: str
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., first: _Optional[int] = ..., messages: _Optional[_Iterable[bytes]] = ..., received: _Optional[int] = ..., progress: _Optional[int] = ..., position: _Optional[str] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "role", "worker", "rank", "host", "workload", "num_nodes", "node", "cores", "gpus", "gpu_bytes", "uncounted", "pairing", "part", "is_redial", "program", "arguments_tag")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    WORKLOAD_FIELD_NUMBER: _ClassVar[int]
    NUM_NODES_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    GPU_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNCOUNTED_FIELD_NUMBER: _ClassVar[int]
    PAIRING_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    IS_REDIAL_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_TAG_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    role: str
    worker: str
    rank: int
    host: str
    workload: str
    num_nodes: int
    node: int
    cores: int
    gpus: int
    gpu_bytes: int
    uncounted: str
    pairing: int
    part: str
    is_redial: bool
    program: str
    arguments_tag: bytes
    def __init__(self, protocol: _Optional[int] = ..., role: _Optional[str] = ..., worker: _Optional[str] = ..., rank: _Optional[int] = ..., host: _Optional[str] = ..., workload: _Optional[str] = ..., num_nodes: _Optional[int] = ..., node: _Optional[int] = ..., cores: _Optional[int] = ..., gpus: _Optional[int] = ..., gpu_bytes: _Optional[int] = ..., uncounted: _Optional[str] = ..., pairing: _Optional[int] = ..., part: _Optional[str] = ..., is_redial: bool = ..., program: _Optional[str] = ..., arguments_tag: _Optional[bytes] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("event", "report", "replayed", "inspected", "finish", "exit", "round", "saved", "assignment", "decision", "end", "end_if_lost", "pairing", "part", "relay", "sample")
    EVENT_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    REPLAYED_FIELD_NUMBER: _ClassVar[int]
    INSPECTED_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    EXIT_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    END_IF_LOST_FIELD_NUMBER: _ClassVar[int]
    PAIRING_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    RELAY_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    event: str
    report: Report
    replayed: Replayed
    inspected: Inspected
    finish: int
    exit: Exit
    round: int
    saved: str
    assignment: Assignment
    decision: Decision
    end: End
    end_if_lost: End
    pairing: Pairing
    part: Part
    relay: bytes
    sample: bytes
    def __init__(self, event: _Optional[str] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., replayed: _Optional[_Union[Replayed, _Mapping]] = ..., inspected: _Optional[_Union[Inspected, _Mapping]] = ..., finish: _Optional[int] = ..., exit: _Optional[_Union[Exit, _Mapping]] = ..., round: _Optional[int] = ..., saved: _Optional[str] = ..., assignment: _Optional[_Union[Assignment, _Mapping]] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., end_if_lost: _Optional[_Union[End, _Mapping]] = ..., pairing: _Optional[_Union[Pairing, _Mapping]] = ..., part: _Optional[_Union[Part, _Mapping]] = ..., relay: _Optional[bytes] = ..., sample: _Optional[bytes] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("text", "tensors", "is_last", "rank", "place")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    tensors: bytes
    is_last: bool
    rank: int
    place: int
    def __init__(self, text: _Optional[bytes] = ..., tensors: _Optional[bytes] = ..., is_last: bool = ..., rank: _Optional[int] = ..., place: _Optional[int] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("job", "paired", "timeout_seconds", "reconnect_seconds", "node", "checkpoints", "resume_step", "resume_digests", "command_label")
    JOB_FIELD_NUMBER: _ClassVar[int]
    PAIRED_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECONNECT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    RESUME_STEP_FIELD_NUMBER: _ClassVar[int]
    RESUME_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    COMMAND_LABEL_FIELD_NUMBER: _ClassVar[int]
    job: str
    paired: bool
    timeout_seconds: float
    reconnect_seconds: float
    node: int
    checkpoints: str
    resume_step: int
    resume_digests: _containers.RepeatedScalarFieldContainer[int]
    command_label: str
    def __init__(self, job: _Optional[str] = ..., paired: bool = ..., timeout_seconds: _Optional[float] = ..., reconnect_seconds: _Optional[float] = ..., node: _Optional[int] = ..., checkpoints: _Optional[str] = ..., resume_step: _Optional[int] = ..., resume_digests: _Optional[_Iterable[int]] = ..., command_label: _Optional[str] = ...) -> None: ...

class Pairing(_message.Message):
    __slots__ = ("number", "role")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    number: int
    role: str
    def __init__(self, number: _Optional[int] = ..., role: _Optional[str] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("phase", "kind", "layer", "tensors", "elements", "severity", "rank")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    SEVERITY_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    phase: str
    kind: str
    layer: int
    tensors: int
    elements: int
    severity: float
    rank: int
    def __init__(self, phase: _Optional[str] = ..., kind: _Optional[str] = ..., layer: _Optional[int] = ..., tensors: _Optional[int] = ..., elements: _Optional[int] = ..., severity: _Optional[float] = ..., rank: _Optional[int] = ...) -> None: ...

class Unmatched(_message.Message):
    __slots__ = ("role", "site", "tensors")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    role: str
    site: str
    tensors: int
    def __init__(self, role: _Optional[str] = ..., site: _Optional[str] = ..., tensors: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("step", "stage", "checksum", "compared", "mismatched", "loss", "gradient_square", "noise_square", "drift_squares", "seconds", "waiting_seconds", "final", "checkpoint", "may_defer_update", "unmatched", "non_finite")
    class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COMPUTE: _ClassVar[Report.Stage]
        UPDATE: _ClassVar[Report.Stage]
    COMPUTE: Report.Stage
    UPDATE: Report.Stage
    class DriftSquaresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    COMPARED_FIELD_NUMBER: _ClassVar[int]
    MISMATCHED_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_SQUARE_FIELD_NUMBER: _ClassVar[int]
    NOISE_SQUARE_FIELD_NUMBER: _ClassVar[int]
    DRIFT_SQUARES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    MAY_DEFER_UPDATE_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    step: int
    stage: Report.Stage
    checksum: int
    compared: _containers.RepeatedCompositeFieldContainer[Tally]
    mismatched: _containers.RepeatedCompositeFieldContainer[Tally]
    loss: float
    gradient_square: float
    noise_square: float
    drift_squares: _containers.ScalarMap[str, float]
    seconds: float
    waiting_seconds: float
    final: bool
    checkpoint: int
    may_defer_update: bool
    unmatched: _containers.RepeatedCompositeFieldContainer[Unmatched]
    non_finite: int
    def __init__(self, step: _Optional[int] = ..., stage: _Optional[_Union[Report.Stage, str]] = ..., checksum: _Optional[int] = ..., compared: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ..., mismatched: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ..., loss: _Optional[float] = ..., gradient_square: _Optional[float] = ..., noise_square: _Optional[float] = ..., drift_squares: _Optional[_Mapping[str, float]] = ..., seconds: _Optional[float] = ..., waiting_seconds: _Optional[float] = ..., final: bool = ..., checkpoint: _Optional[int] = ..., may_defer_update: bool = ..., unmatched: _Optional[_Iterable[_Union[Unmatched, _Mapping]]] = ..., non_finite: _Optional[int] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("action", "last", "measure_drift", "quiet", "defer_update", "checks_kernels", "step", "reference", "suspect", "times", "checkpoint_keeping")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        GO: _ClassVar[Decision.Action]
        REPLAY: _ClassVar[Decision.Action]
        STOP: _ClassVar[Decision.Action]
        INSPECT: _ClassVar[Decision.Action]
        ATTRIBUTE: _ClassVar[Decision.Action]
    GO: Decision.Action
    REPLAY: Decision.Action
    STOP: Decision.Action
    INSPECT: Decision.Action
    ATTRIBUTE: Decision.Action
    class ReferenceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class SuspectEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    ACTION_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    MEASURE_DRIFT_FIELD_NUMBER: _ClassVar[int]
    QUIET_FIELD_NUMBER: _ClassVar[int]
    DEFER_UPDATE_FIELD_NUMBER: _ClassVar[int]
    CHECKS_KERNELS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    SUSPECT_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_KEEPING_FIELD_NUMBER: _ClassVar[int]
    action: Decision.Action
    last: bool
    measure_drift: bool
    quiet: bool
    defer_update: bool
    checks_kernels: bool
    step: int
    reference: _containers.ScalarMap[int, int]
    suspect: _containers.ScalarMap[int, int]
    times: int
    checkpoint_keeping: int
    def __init__(self, action: _Optional[_Union[Decision.Action, str]] = ..., last: bool = ..., measure_drift: bool = ..., quiet: bool = ..., defer_update: bool = ..., checks_kernels: bool = ..., step: _Optional[int] = ..., reference: _Optional[_Mapping[int, int]] = ..., suspect: _Optional[_Mapping[int, int]] = ..., times: _Optional[int] = ..., checkpoint_keeping: _Optional[int] = ...) -> None: ...

class Replayed(_message.Message):
    __slots__ = ("unrepeated", "times", "flaky", "checksums", "failure")
    UNREPEATED_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    FLAKY_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    unrepeated: _containers.RepeatedScalarFieldContainer[str]
    times: int
    flaky: bool
    checksums: _containers.RepeatedScalarFieldContainer[int]
    failure: str
    def __init__(self, unrepeated: _Optional[_Iterable[str]] = ..., times: _Optional[int] = ..., flaky: bool = ..., checksums: _Optional[_Iterable[int]] = ..., failure: _Optional[str] = ...) -> None: ...

class Inspected(_message.Message):
    __slots__ = ("corrupted",)
    CORRUPTED_FIELD_NUMBER: _ClassVar[int]
    corrupted: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, corrupted: _Optional[_Iterable[str]] = ...) -> None: ...

class Exit(_message.Message):
    __slots__ = ("failure", "rank", "detail", "output", "was_asked_to_stop")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    WAS_ASKED_TO_STOP_FIELD_NUMBER: _ClassVar[int]
    failure: str
    rank: int
    detail: str
    output: str
    was_asked_to_stop: bool
    def __init__(self, failure: _Optional[str] = ..., rank: _Optional[int] = ..., detail: _Optional[str] = ..., output: _Optional[str] = ..., was_asked_to_stop: bool = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("exit_code", "headline", "restart", "is_culprit")
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    HEADLINE_FIELD_NUMBER: _ClassVar[int]
    RESTART_FIELD_NUMBER: _ClassVar[int]
    IS_CULPRIT_FIELD_NUMBER: _ClassVar[int]
    exit_code: int
    headline: str
    restart: bool
    is_culprit: bool
    def __init__(self, exit_code: _Optional[int] = ..., headline: _Optional[str] = ..., restart: bool = ..., is_culprit: bool = ...) -> None: ...

class PeerMessage(_message.Message):
    __slots__ = ("digests", "release", "fetch", "block", "part")
    class Descriptor(_message.Message):
        __slots__ = ("id", "micro_batch", "phase", "site", "occurrence", "elements", "signature", "call", "is_received", "window_bytes")
        ID_FIELD_NUMBER: _ClassVar[int]
        MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
        PHASE_FIELD_NUMBER: _ClassVar[int]
        SITE_FIELD_NUMBER: _ClassVar[int]
        OCCURRENCE_FIELD_NUMBER: _ClassVar[int]
        ELEMENTS_FIELD_NUMBER: _ClassVar[int]
        SIGNATURE_FIELD_NUMBER: _ClassVar[int]
        CALL_FIELD_NUMBER: _ClassVar[int]
        IS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
        WINDOW_BYTES_FIELD_NUMBER: _ClassVar[int]
        id: int
        micro_batch: int
        phase: str
        site: str
        occurrence: int
        elements: int
        signature: int
        call: str
        is_received: bool
        window_bytes: int
        def __init__(self, id: _Optional[int] = ..., micro_batch: _Optional[int] = ..., phase: _Optional[str] = ..., site: _Optional[str] = ..., occurrence: _Optional[int] = ..., elements: _Optional[int] = ..., signature: _Optional[int] = ..., call: _Optional[str] = ..., is_received: bool = ..., window_bytes: _Optional[int] = ...) -> None: ...
    class Digests(_message.Message):
        __slots__ = ("descriptors", "ids", "values", "inputs", "first_ordinal", "ends_stage")
        DESCRIPTORS_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        FIRST_ORDINAL_FIELD_NUMBER: _ClassVar[int]
        ENDS_STAGE_FIELD_NUMBER: _ClassVar[int]
        descriptors: _containers.RepeatedCompositeFieldContainer[PeerMessage.Descriptor]
        ids: _containers.RepeatedScalarFieldContainer[int]
        values: _containers.RepeatedScalarFieldContainer[int]
        inputs: _containers.RepeatedScalarFieldContainer[int]
        first_ordinal: int
        ends_stage: bool
        def __init__(self, descriptors: _Optional[_Iterable[_Union[PeerMessage.Descriptor, _Mapping]]] = ..., ids: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[int]] = ..., inputs: _Optional[_Iterable[int]] = ..., first_ordinal: _Optional[int] = ..., ends_stage: bool = ...) -> None: ...
    class Release(_message.Message):
        __slots__ = ("below", "numbers")
        BELOW_FIELD_NUMBER: _ClassVar[int]
        NUMBERS_FIELD_NUMBER: _ClassVar[int]
        below: int
        numbers: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, below: _Optional[int] = ..., numbers: _Optional[_Iterable[int]] = ...) -> None: ...
    class Fetch(_message.Message):
        __slots__ = ("index", "block", "checksum")
        INDEX_FIELD_NUMBER: _ClassVar[int]
        BLOCK_FIELD_NUMBER: _ClassVar[int]
        CHECKSUM_FIELD_NUMBER: _ClassVar[int]
        index: int
        block: int
        checksum: int
        def __init__(self, index: _Optional[int] = ..., block: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...
    class Block(_message.Message):
        __slots__ = ("tensor_digest", "checksum", "data", "failure")
        TENSOR_DIGEST_FIELD_NUMBER: _ClassVar[int]
        CHECKSUM_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        FAILURE_FIELD_NUMBER: _ClassVar[int]
        tensor_digest: int
        checksum: int
        data: bytes
        failure: str
        def __init__(self, tensor_digest: _Optional[int] = ..., checksum: _Optional[int] = ..., data: _Optional[bytes] = ..., failure: _Optional[str] = ...) -> None: ...
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    digests: PeerMessage.Digests
    release: PeerMessage.Release
    fetch: PeerMessage.Fetch
    block: PeerMessage.Block
    part: Part
    def __init__(self, digests: _Optional[_Union[PeerMessage.Digests, _Mapping]] = ..., release: _Optional[_Union[PeerMessage.Release, _Mapping]] = ..., fetch: _Optional[_Union[PeerMessage.Fetch, _Mapping]] = ..., block: _Optional[_Union[PeerMessage.Block, _Mapping]] = ..., part: _Optional[_Union[Part, _Mapping]] = ...) -> None: ...
