"""The result in the Open Compute Project's test output format: one test run, with a step for each node or side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import ocptv.output as tv
from ocptv.output.dut import HardwareInfo

import pairing
from pairing.config.secrets import public_line
from pairing.report.summary import describe_device, warning_lines
from pairing.store.events import Joined
from pairing.store.state import RunState
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import judge
from pairing.verdict.sweep import judge_nodes


@dataclass(frozen=True)
class _Subject:
    name: str
    ranks: tuple[Joined, ...]
    judgement: Judgement
    diagnosis: tv.DiagnosisType
    measurements: Mapping[str, int]


class _Lines(tv.Writer):
    def __init__(self) -> None:
        self.lines: list[str] = []

    def write(self, buffer: str) -> None:
        self.lines.append(f"{buffer}\n")


def ocp_output(state: RunState) -> str:
    tv.config(writer=(output := _Lines()))
    judgement, subjects = judge(state), list(_subjects(state))
    parameters: dict[str, str | int] = {"kind": state.kind.value, "injected": " ; ".join(state.injected)}
    parameters["started"] = datetime.fromtimestamp(state.started.time, UTC).isoformat()
    command_line = public_line(state.started.command_line)
    run = tv.TestRun("pairing", pairing.__version__, command_line=command_line, parameters=parameters)
    ranks = [joined for each in subjects for joined in each.ranks]
    dut = tv.Dut(",".join(dict.fromkeys(joined.host for joined in ranks)) or "unknown")
    devices = {
        (joined.host, device.id): device for joined in ranks for device in (*joined.devices, *joined.host_devices)
    }
    hardware = {
        key: dut.add_hardware_info(
            describe_device(device),
            location=device.pci_address or None,
            serial_no=device.serial or None,
            computer_system=key[0],
        )
        for key, device in devices.items()
    }
    run.start(dut=dut)
    for line in warning_lines(state):
        run.add_log(tv.LogSeverity.WARNING, line, source_location=None)
    for subject in subjects:
        _add_step(run, subject, hardware, is_drill=bool(state.injected))
    status, result = tv.TestStatus.ERROR, tv.TestResult.NOT_APPLICABLE
    if judgement.verdict is None or state.injected:  # Neither tests the hardware.
        status = tv.TestStatus.SKIP
    elif judgement.verdict in (Verdict.MATCH, Verdict.FAULTY, Verdict.DIVERGED):
        status, result = tv.TestStatus.COMPLETE, tv.TestResult.FAIL if judgement.exit_code else tv.TestResult.PASS
    else:
        run.add_error(symptom=f"pairing-{judgement.verdict}", message=judgement.reason, source_location=None)
    run.end(status=status, result=result)
    return "".join(output.lines)


def _diagnosis(judgement: Judgement, *, is_culprit: bool) -> tv.DiagnosisType:
    """Other tools act on a failed diagnosis, so only a conviction is one."""
    if is_culprit:
        return tv.DiagnosisType.FAIL
    return tv.DiagnosisType.PASS if judgement.verdict is Verdict.MATCH else tv.DiagnosisType.UNKNOWN


def _subjects(state: RunState) -> Iterator[_Subject]:
    if state.sweep:
        for node, judgement in judge_nodes(state).items():
            counts = {"rounds compared": node.rounds_compared, "rounds differing": len(node.dissent)}
            yield _Subject(
                node.title, node.ranks, judgement, _diagnosis(judgement, is_culprit=bool(judgement.culprit)), counts
            )
        return
    judgement, findings = judge(state), state.findings
    counts = {"steps compared": findings.steps_compared, "tensors compared": findings.compared.overall().tensors}
    counts["tensors mismatched"] = findings.mismatched_overall().tensors
    for role in reversed(state.kind.roles) if state.is_pair else state.kind.roles[-1:]:
        diagnosis = _diagnosis(judgement, is_culprit=bool(judgement.culprit and judgement.culprit.role is role))
        name = f"{state.hosts(role)} ({role})" if state.is_pair else state.hosts(role)
        yield _Subject(name, tuple(state.handshake.ranks[role].values()), judgement, diagnosis, counts)


def _add_step(
    run: tv.TestRun, subject: _Subject, hardware: Mapping[tuple[str, str], HardwareInfo], *, is_drill: bool
) -> None:
    judgement, step = subject.judgement, run.add_step(subject.name)
    culprit = judgement.culprit if subject.diagnosis is tv.DiagnosisType.FAIL else None
    device = hardware.get((culprit.host or "", culprit.device.id)) if culprit and culprit.device else None
    core = tv.Subcomponent(name=f"core {culprit.core}") if culprit and culprit.core is not None else None
    verdict = "not-accused" if judgement.culprit and not culprit else judgement.verdict or "finished"
    with step.scope():
        for name, value in subject.measurements.items():
            step.add_measurement(name=name, value=value)
        step.add_diagnosis(
            tv.DiagnosisType.UNKNOWN if is_drill else subject.diagnosis,
            verdict=f"pairing-{'drill-' * is_drill}{verdict}",
            message=judgement.reason,
            hardware_info=device,
            subcomponent=core,
            source_location=None,
        )
