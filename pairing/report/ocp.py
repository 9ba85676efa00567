"""The result in the Open Compute Project's test output format: one test run, with a step for each node or side."""

from collections.abc import Mapping
from datetime import UTC, datetime

import ocptv.output as tv
from ocptv.output.dut import HardwareInfo

import pairing
from pairing.config.secrets import public_line
from pairing.report.facts import describe_device
from pairing.report.run_view import Tested, view_for
from pairing.report.summary import warning_lines
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import judge


class _Lines(tv.Writer):
    def __init__(self) -> None:
        self.lines: list[str] = []

    def write(self, buffer: str) -> None:
        self.lines.append(f"{buffer}\n")


def ocp_output(state: RunState) -> str:
    tv.config(writer=(output := _Lines()))
    judgement, subjects = judge(state), list(view_for(state).tested())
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
    if judgement.verdict is None or state.injected or state.kind is RunKind.DIFF:  # None of these tests hardware.
        status = tv.TestStatus.SKIP
    elif judgement.verdict in (Verdict.MATCH, Verdict.FAULTY, Verdict.DIVERGED):
        status, result = tv.TestStatus.COMPLETE, tv.TestResult.FAIL if judgement.exit_code else tv.TestResult.PASS
    else:
        run.add_error(symptom=f"pairing-{judgement.verdict}", message=judgement.reason, source_location=None)
    run.end(status=status, result=result)
    return "".join(output.lines)


def _add_step(
    run: tv.TestRun, subject: Tested, hardware: Mapping[tuple[str, str], HardwareInfo], *, is_drill: bool
) -> None:
    judgement, step = subject.judgement, run.add_step(subject.name)
    culprit, diagnosis = subject.culprit, tv.DiagnosisType.UNKNOWN
    if not is_drill and (culprit or judgement.verdict is Verdict.MATCH):
        diagnosis = tv.DiagnosisType.FAIL if culprit else tv.DiagnosisType.PASS  # Other tools act on a failure.
    device = hardware.get((culprit.host or "", culprit.device.id)) if culprit and culprit.device else None
    core = tv.Subcomponent(name=f"core {culprit.core}") if culprit and culprit.core is not None else None
    verdict = "not-accused" if judgement.culprit and not culprit else judgement.word
    with step.scope():
        for name, value in subject.measurements.items():
            step.add_measurement(name=name, value=value)
        step.add_diagnosis(
            diagnosis,
            verdict=f"pairing-drill-{verdict}" if is_drill else f"pairing-{verdict}",
            message=judgement.reason,
            hardware_info=device,
            subcomponent=core,
            source_location=None,
        )
