"""The built-in job as a run's workload: its options, its replays, and which ranks an error may have come from."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

from pairing.builtin.architecture import PRESETS
from pairing.builtin.preflight import check_layout, check_model
from pairing.builtin.round_plan import OPERATORS, describe_coverage
from pairing.builtin.sizing import sized
from pairing.compare.mismatch import STAGE_CHECKSUM, Divergence, Mismatch
from pairing.config.comparison import Comparison, earliest
from pairing.config.job import MAX_RANKS, Job, as_job
from pairing.config.options import flag_of
from pairing.errors import UsageError
from pairing.hardware.inventory import Capacity
from pairing.probe.keys import Phase, Role, kind_of
from pairing.record import Event, Fact, Record
from pairing.store.kinds import RunKind
from pairing.store.workloads import Workload

_SOAK: dict[str, Any] = {"dtype": "bfloat16", "model": "auto", "dp": 0}
_NOT_IN_ROUNDS = ("guard", "sam_rho", "seq_len_warmup", "checkpoint_every", "save_models", "eval_data")
# With sequence parallelism these are a rank's share of a reduce-scatter. The other sites follow an all-gather,
# which hands every rank the same values, so another rank's error would show on all of them.
_SCATTERED = {Phase.FORWARD: ("block", "loss"), Phase.BACKWARD: ("block", "embed")}


class Corrupted(Record):
    """A tensor of the built-in job's state that is no longer what its rank wrote there."""

    rank: int
    site: str
    part: Literal["master weight", "first moment", "second moment", "working weight"]


class StateChecked(Fact):
    """After a mismatch, one side compared its state with its own last digests."""

    event: Literal["state-checked"] = "state-checked"
    step: int
    role: Role
    corrupted: tuple[Corrupted, ...] = ()


class BuiltIn(Workload):
    @classmethod
    def accept(cls, asked: Comparison, kind: RunKind) -> Job:
        if kind is RunKind.DIFF:
            raise UsageError("--mode diff is not for the built-in job; give each worker its command after --")
        given = {name: getattr(asked, name) for name in asked.model_fields_set}
        job = Job.model_construct(**(_SOAK if asked.preset == "soak" else {}) | given)
        super().accept(job, kind)
        check_options(job, kind)
        if job.model in PRESETS and job.dp:  # A sweep's faults can be checked only against a node's own job.
            (check_layout if kind is RunKind.SWEEP else check_model)(job, PRESETS[job.model])
        return job

    @classmethod
    def fit(cls, asked: Comparison, kind: RunKind, hosts: Sequence[Capacity], sharing: int = 1) -> Job:
        return sized(as_job(asked) if _needs_the_built_in_job(asked) else cls.accept(asked, kind), hosts, sharing)

    @property
    def _job(self) -> Job:
        return as_job(self._state.job)

    @property
    def name(self) -> str:
        return f"the model {self._job.model}"

    @property
    def num_ranks(self) -> int:
        return self._job.num_ranks

    @property
    def planned_steps(self) -> int | None:
        return earliest(self._job.planned_steps, self._job.max_steps)

    def rounds_covered(self) -> str | None:
        state, job = self._state, self._job
        types = "".join({each.identity.get(OPERATORS, "") for each in state.handshake.ranks[Role.REFERENCE].values()})
        return describe_coverage(job, state.training.steps // job.steps_per_round, types) if job.has_rounds else None

    def final_digests(self, of_ranks: list[int]) -> list[int]:
        return of_ranks[: self._job.tp * self._job.dp]  # A spare replica holds no share of the model.

    def saves_checkpoint_at(self, step: int) -> bool:
        return (every := self._job.checkpoint_every) is not None and step % every == 0

    def wants_replay(self, step: int) -> bool:
        findings = self._state.findings
        replayed = {replay.step for replay in findings.replays}
        has_room = step not in replayed and len(replayed) < self._job.max_replays
        return has_room and bool(findings.first_in(step)) and not findings.drifted_apart

    def to_inspect(self, step: int, first: Divergence) -> Sequence[Mismatch] | None:
        """A check of all of the state goes with every replay, and with as many mismatches again that get none."""
        state = self._state
        replayed, checked = ({each.step for each in done} for done in (state.findings.replays, state.all(StateChecked)))
        is_due = self.wants_replay(step) or len(checked - replayed) < state.job.max_replays
        is_news = not (state.findings.drifted_apart and checked)
        return () if is_due and is_news and step not in checked else None

    def inspected(self, step: int, role: Role, replies: Iterable[str]) -> Event:
        return StateChecked(step=step, role=role, corrupted=tuple(map(Corrupted.model_validate_json, replies)))

    def can_compute_again(self, mismatch: Mismatch, step: int | None) -> bool:
        return not mismatch.desynchronized and (mismatch.phase in (Phase.INIT, Phase.UPDATE) or mismatch.step == step)

    def sources_of(self, role: Role, mismatch: Mismatch, ranks: Collection[int]) -> set[int]:
        """A sum over ranks carries one rank's error into another's share."""
        rank, tp = min(ranks), self._job.tp
        if mismatch.phase is Phase.REDUCED:
            group = self._owners(mismatch.site, rank)
        elif len(ranks) > 1 or kind_of(mismatch.site) in _SCATTERED.get(mismatch.phase, ()):
            group = set(range(rank - rank % tp, rank - rank % tp + tp))
        else:
            group = {rank}
        # An update takes the gradient's norm from every rank, and a checksum stands for a whole stage.
        is_shared_by_all = mismatch.site == STAGE_CHECKSUM or (mismatch.phase is Phase.UPDATE and len(ranks) > 1)
        return group if group.issuperset(ranks) and not is_shared_by_all else set(range(self._state.num_ranks))

    def sources_of_corruption(self, found: Corrupted) -> set[int]:
        """A working weight came through an all-gather, and no digest was taken of it since."""
        return self._owners(found.site, found.rank) if found.part == "working weight" else {found.rank}

    def _owners(self, parameter: str, rank: int) -> set[int]:
        """The ranks among which ZeRO-1 shares out this rank's part of a parameter."""
        stride = 1 if kind_of(parameter) == "norm" else self._job.tp
        return set(range(rank % stride, self._state.num_ranks, stride))


def check_options(job: Job, kind: RunKind) -> None:
    """The checks that need no file."""
    if job.has_rounds or kind is RunKind.SWEEP:
        if name := next((name for name in _NOT_IN_ROUNDS if getattr(job, name)), None):
            raise UsageError(f"{flag_of(name)} is for one long training run, and rounds are many short ones; drop it")
        if job.max_steps:
            raise UsageError("--max-steps would cut a round short; use --rounds")
    if job.allow:
        raise UsageError("--allow is for findings about a command; the built-in job has none")
    if job.guard and kind is RunKind.PAIR:
        raise UsageError("--guard is for a run with no partner; use `pairing train`")
    if job.guard and job.device == "xla":
        raise UsageError("--guard does not run on --device xla")
    if "shadow-replica" in job.guard and (job.sam_rho or job.save_models or job.eval_data):
        raise UsageError("--guard shadow-replica goes with none of --sam-rho, --save-models and --eval-data")
    if "gradient-scaling" in job.guard and job.dtype == "float16":
        raise UsageError("--guard gradient-scaling would overflow float16; use bfloat16, or leave that guard out")
    if job.seq_len_warmup and job.task == "multiple-choice":
        raise UsageError("--seq-len-warmup would cut the answers off; drop it for --task multiple-choice")
    if job.num_ranks > MAX_RANKS:
        raise UsageError(f"--tp {job.tp} × --dp {job.dp} is over the limit of {MAX_RANKS} ranks")
    if job.task == "multiple-choice" and not (job.data and job.eval_data):
        raise UsageError("--task multiple-choice needs --data and --eval-data")
    if job.task != "multiple-choice" and (job.eval_data or job.columns):
        raise UsageError("--eval-data and --columns need --task multiple-choice")
    if job.model in (*PRESETS, "auto") and job.init == "pretrained":
        raise UsageError(f"--model {job.model} has no pretrained weights; drop --init, or name another model")


def accept_before_workers_join(asked: Comparison, kind: RunKind) -> Comparison:
    """They may yet bring a command. If they do not, `fit` accepts the built-in job then."""
    return (BuiltIn if _needs_the_built_in_job(asked) else Workload).accept(asked, kind)


def _needs_the_built_in_job(asked: Comparison) -> bool:
    return bool(asked.model_dump(exclude_defaults=True, exclude=set(Comparison.model_fields)))
