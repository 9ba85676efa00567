"""Plants known faults, and holds each verdict against what was planted."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pairing.builtin.preflight import check_job
from pairing.builtin.sizing import sized
from pairing.config.comparison import Mode, updated
from pairing.config.job import Job
from pairing.config.network import ServerOptions
from pairing.errors import UsageError
from pairing.hardware.inventory import capacity
from pairing.pair.local import run_locally
from pairing.probe.faults import parse_fault
from pairing.probe.keys import Role
from pairing.report.attribution_rows import leading_attribution
from pairing.store.events import Started
from pairing.store.folder import check_unused
from pairing.store.state import RunState
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import judge, rules_of

# The name, the mode, the fault at step 2 on the last rank, and the verdict that it must get.
_CASES = (
    ("healthy", Mode.LOCKSTEP, None, Verdict.MATCH),
    ("lowest-bit", Mode.LOCKSTEP, "site=layers.1.mlp,phase=forward,bit=0", Verdict.FAULTY),
    ("nan-gradient", Mode.PARAM_SYNC, "site=layers.2.attention,phase=backward,kind=nan", Verdict.FAULTY),
    ("zeroed-values", Mode.DRIFT, "site=norm.weight,phase=gradient,kind=zero,elements=8", Verdict.FAULTY),
    ("bad-reference", Mode.LOCKSTEP, "site=layers.0.attention,phase=forward,role=reference", Verdict.FAULTY),
    ("repeatable", Mode.LOCKSTEP, "site=head,phase=forward,role=reference,persistent=true", Verdict.DIVERGED),
    ("optimizer-state", Mode.PARAM_SYNC, "site=embed.weight,phase=update,occurrence=1", Verdict.DIVERGED),
)
# The same for kernels that stay defective. Those that convict must also give the operator and a reproducer.
_KERNEL_CASES = (
    ("always-wrong", Mode.LOCKSTEP, ["op=aten.silu.default,bit=31"], Verdict.FAULTY),
    ("always-lowest-bit", Mode.PARAM_SYNC, ["op=aten.mm.default,bit=0"], Verdict.FAULTY),
    ("intermittent", Mode.DRIFT, ["op=aten.silu_backward.default,probability=0.5,role=reference"], Verdict.FAULTY),
    ("optimizer-kernel", Mode.LOCKSTEP, ["op=aten._fused_adamw_.default,kind=nan"], Verdict.FAULTY),
    (
        "both-sides",
        Mode.LOCKSTEP,
        [f"op=aten.silu.default,probability=0.5,role={role},seed={seed}" for seed, role in enumerate(Role)],
        Verdict.DIVERGED,
    ),
)


@dataclass(frozen=True)
class SelftestCase:
    name: str
    expected: str
    found: str
    passed: bool


def run_selftest(base: Job, out: Path | None) -> Iterator[SelftestCase]:
    check_unused(out)
    with tempfile.TemporaryDirectory(prefix="pairing-") as scratch:
        for name, job, verdict in _jobs(sized(base, [capacity()])):
            check_job(job)
            state = run_locally(Started(job=job), ServerOptions(), (out or Path(scratch)) / name).state
            if problem := rules_of(state).usage_problem:
                raise UsageError(problem)
            if state.ended and (state.ended.cut_short or "").startswith("stopped by"):
                raise KeyboardInterrupt
            expected, found = _expected(job, verdict), _found(state)
            yield SelftestCase(name, expected, found, passed=expected == found)


def _jobs(base: Job) -> Iterator[tuple[str, Job, Verdict]]:
    base, rank = updated(base, steps=3, seq_len=16 * base.tp, batch_size=2), f"rank={base.num_ranks - 1}"
    for name, mode, fault, verdict in _CASES:
        specs = [f"{fault},step=2,{rank}"] if fault else []
        # These never show again, so a longer search would find nothing.
        yield name, updated(base, mode=mode, inject=specs, attribution_budget="0.5s"), verdict
    if base.device != "xla":
        for name, mode, faults, verdict in _KERNEL_CASES:
            yield name, updated(base, mode=mode, inject=[f"{each},{rank}" for each in faults], fail_fast=True), verdict


def _expected(job: Job, verdict: Verdict) -> str:
    if not job.inject:
        return verdict
    fault, convicts = parse_fault(job.inject[0]), verdict is Verdict.FAULTY
    place = f"in {fault.op}" if fault.op else f"at step 2, rank {fault.rank}, {fault.phase} {fault.site}"
    blame = f"blames the {fault.role or Role.SUSPECT}'s rank {fault.rank}" + (", with a reproducer" if fault.op else "")
    return f"{verdict} {place}, {blame}" if convicts else f"{verdict} {place}"


def _found(state: RunState) -> str:
    judgement = judge(state)
    attribution = leading_attribution(state, judgement.culprit)
    found = str(judgement.verdict)
    if attribution and attribution.operator:
        found += f" in {attribution.operator.name}"
    elif state.findings.first:
        found += f" at {state.findings.first}"
    found += f", blames the {culprit.role}'s rank {culprit.rank}" if (culprit := judgement.culprit) else ""
    return found + (", with a reproducer" if attribution and attribution.reproducer else "")
