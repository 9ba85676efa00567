"""The verdict in words, short enough to paste into a ticket."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pairing.compare.mismatch import Mismatch
from pairing.probe.keys import Role
from pairing.report.attribution import attribution_rows
from pairing.report.result import by_site_kind, waiting_share
from pairing.report.sweep import gravest_pairing, node_table, sweep_facts
from pairing.store.events import Device, Diagnosed
from pairing.store.findings import BitErrors
from pairing.store.handshake import in_environment
from pairing.store.state import RunState
from pairing.text import printable
from pairing.verdict.evidence import Culprit
from pairing.verdict.explanation import count
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import host_of, judge, length_of
from pairing.verdict.warnings import causes_of, warnings_of

_ALARMS_SHOWN = 8
_ON_SITES = "Frequency is the share of elements that were wrong. Severity is their mean relative error, at its worst."
_OUTCOMES = {
    "corruption": "the replay differed, so it was corruption",
    "repeated": "it repeated, so it was the data or the optimizer, and nobody is accused",
    "skipped": "it repeated, so it was the data or the optimizer; the batch was skipped, and nobody is accused",
    "unresolved": "replays did not clear it, and the last result was kept; pair this node",
}


def headline(state: RunState) -> str:
    """The verdict, the host and the next action."""
    judgement = judge(state)
    return headline_of(state, host_of(state, judgement), judgement.verdict, judgement.action)


def headline_of(state: RunState, host: str, verdict: Verdict | None, action: str) -> str:
    line = f"{(verdict or 'finished').upper()} {host}: {action}"
    if state.injected:
        line += " [injected faults: a drill, not evidence about this hardware]"
    return printable(line)


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.3g}" if math.isfinite(value) else "not finite"


def describe_device(device: Device) -> str:
    details = (
        device.name if device.name not in device.id else "",
        device.serial and f"serial {device.serial}",
        device.pci_address and f"PCI {device.pci_address}",
    )
    return ", ".join(filter(None, (device.id, *details)))


def culprit_row(culprit: Culprit) -> tuple[str, str]:
    where = f"rank {culprit.rank}, {describe_device(culprit.device)}" if culprit.device else "device not known"
    core = "" if culprit.core is None else f", core {culprit.core}{' alone' * bool(culprit.attribution)}"
    return "culprit", f"the {culprit.role}, {culprit.host or 'host not known'}, {where}{core}"


def diagnosis_rows(found: Diagnosed) -> Iterator[tuple[str, str]]:
    cause = found.cause
    if found.op:
        yield "operator", f"{found.op} at {found.source or 'an unknown line'}"
    elif found.source:
        yield "line", found.source
    if found.is_from_eager_rerun:
        yield "placed", "by a rerun without torch.compile"
    if difference := found.difference:
        largest = number(difference.largest)
        yield "difference", f"{difference.elements:,} of {difference.size:,} elements, by up to {largest}"
    yield "cause", f"{cause.kind}, {'confirmed' if cause.confirmed else 'not confirmed'}: {cause.detail}"
    yield "fix" if cause.confirmed else "to try", cause.fix


def describe_place(mismatch: Mismatch) -> str:
    return f"step {mismatch.step}, rank {mismatch.rank}, {mismatch.phase} {mismatch.site}"


def blame_rows(state: RunState, culprit: Culprit | None) -> Iterator[tuple[str, str]]:
    """Which device and operator erred, and how that is known."""
    if culprit:
        yield culprit_row(culprit)
    if not state.sweep:
        yield from attribution_rows(state, culprit)
    elif (pairing := gravest_pairing(state)) and pairing.ended:
        yield from pairing.ended.facts


def alarm_rows(state: RunState) -> Iterator[tuple[str, str]]:
    if state.job.guard:
        yield "guards", f"{', '.join(state.job.guard)}: {count(len(state.training.alarms), 'alarm')}"
    for alarm in state.training.alarms[-_ALARMS_SHOWN:]:
        rank = "" if alarm.rank is None else f", rank {alarm.rank}"
        place = f" at step {alarm.fault_step}{rank}, {alarm.phase} {alarm.site}" if alarm.site else ""
        yield "alarm", f"step {alarm.step}, {alarm.guard}: {_OUTCOMES[alarm.outcome]}{place}"


def culprits_bit_errors(state: RunState, culprit: Culprit | None) -> tuple[BitErrors, str]:
    """With whose departure they are. The stored ones are always the suspect's from the reference."""
    role, errors = culprit.role if culprit else Role.SUSPECT, state.findings.bit_errors
    whose = f"from the {state.kind.name_of(role.peer)}'s value to the {state.kind.name_of(role)}'s"
    return errors if role is Role.SUSPECT else errors.reversed(), whose


def _answer(state: RunState, judgement: Judgement) -> Iterator[tuple[str, str]]:
    yield from blame_rows(state, judgement.culprit)
    for found in (causes := causes_of(state)):
        if found.mismatch != causes[0].mismatch:
            yield "also", describe_place(found.mismatch)
        yield from diagnosis_rows(found)
    yield from alarm_rows(state)


def _measurements(state: RunState, judgement: Judgement) -> Iterator[tuple[str, str]]:
    if state.findings.first and (equal := state.findings.first.mismatch.inputs_equal) is not None:
        yield "its inputs", "equal" if equal else "already differ"
    if (mismatched := state.findings.mismatched_overall()).tensors:
        measured = f", {count(mismatched.elements, 'element')}" if mismatched.elements else ""
        yield "mismatched", count(mismatched.tensors, "tensor") + measured
    if state.findings.bit_errors.elements:
        errors, whose = culprits_bit_errors(state, judgement.culprit)
        yield "values", f"{errors.describe()} ({whose})"
    if state.training.wcnts is not None:
        yield "wcnts", f"{number(state.training.wcnts)}: the size of the gradient's error ÷ its own, at the worst step"
    if state.training.last_drift:
        yield "drift", f"{number(state.training.last_drift.drift)} at step {state.training.last_drift.step}"
    if scores := state.training.scores:
        accuracy = ", ".join(f"{name} {share:.1%}" for name, share in sorted(scores.accuracy.items()))
        yield "accuracy", f"{accuracy} on {scores.questions:,} questions"
        shares = ", ".join(f"{name} {share:.1%}" for name, share in sorted(scores.disagreement.items()))
        yield "disagreement", f"{shares} with the reference's answers"


def _coverage(state: RunState) -> Iterator[tuple[str, str]]:
    if (compared := state.findings.compared.overall()).tensors:
        yield "compared", f"{compared.tensors:,} tensors, {compared.elements:,} elements, {length_of(state)}"
    for failed in state.interruptions:
        yield "resumed", f"after the {failed.role} {failed.detail}" if failed else "after a stop"
    if covered := state.covered:
        ranks = count(len(state.handshake.ranks[state.kind.roles[-1]]), "rank")
        sites = f"{count(covered.modules, 'module')}, {count(covered.parameters, 'parameter')}"
        yield "covered", f"{ranks}, {sites}; phases: {', '.join(covered.phases) or 'none'}"
        yield from (("note", note) for note in covered.notes)
    for role, side in state.handshake.ranks.items():
        for note in dict.fromkeys(note for joined in side.values() for note in joined.notes):
            yield "note", f"{state.kind.name_of(role)}: {note}"
    if judge(state).verdict == "match":
        for name, (ours, theirs) in state.handshake.differences(in_environment).items():
            yield "note", f"the bits agree though {name} differs: {ours} against {theirs}"
    if (share := waiting_share(state)) is not None:
        yield "waiting", f"the suspect idled for {share:.1%} of its time in {state.job.mode} mode"
    for role in state.kind.roles:
        if (losses := state.training.losses[role]) and not state.job.has_rounds:
            spikes = state.training.spikes[role]
            note = f", {count(len(spikes), 'spike')} from step {spikes[0]}" if spikes else ""
            yield f"{state.kind.name_of(role)} loss", f"{losses[0]:.4f} → {losses[-1]:.4f}{note}"
    if not state.compares and (digest := state.training.final_digests.get(Role.REFERENCE)):
        yield "final digest", digest
    if compared.tensors:
        tested, untested = state.handshake.devices(state.kind.roles[-1])
        yield "tested", "; ".join(map(describe_device, tested))
        yield "not tested", "; ".join(map(describe_device, untested)) or "no other device found"
    for spec in state.injected:
        yield "injected", spec


def details(state: RunState) -> list[tuple[str, str]]:
    """All facts but those that answer the reader's question."""
    return list(sweep_facts(state) if state.sweep else chain(_measurements(state, judge(state)), _coverage(state)))


def site_table(state: RunState) -> list[tuple[str, ...]]:
    """The phases and kinds of site that had mismatches, under a header."""
    rows = [
        (
            row.phase,
            row.kind,
            f"{row.mismatched.tensors:,} of {row.compared.tensors:,}",
            number(row.frequency),
            number(row.severity),
        )
        for row in by_site_kind(state.findings)
        if row.mismatched.tensors
    ]
    if state.findings.drifted_apart or not state.is_pair or not rows:  # After that, everything differs.
        return []
    return [("phase", "site kind", "tensors", "frequency", "severity"), *rows]


def as_table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Plain lines that are never wrapped, so that they can be pasted and searched."""
    table, console = Table.grid(padding=(0, 2)), Console(width=1 << 16)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return ["".join(part.text for part in line).rstrip() for line in console.render_lines(table, pad=False) if line]


def warning_lines(state: RunState) -> list[str]:
    return [
        f"Warning ({each.kind}){f' at {each.source}' * bool(each.source)}: {each.detail}."
        for each in warnings_of(state)
    ]


def summary(state: RunState, opening: Sequence[str] = (), *, with_output: bool = True) -> str:
    """`opening` takes the place of the headline and the reason."""
    verdict = [*(opening or [headline(state), judge(state).reason]), *warning_lines(state)]
    sites = as_table(site_table(state))
    blocks = [verdict, as_table([*_answer(state, judge(state)), *details(state)]), sites + [_ON_SITES] * bool(sites)]
    if state.sweep:
        blocks.insert(1, as_table(node_table(state)))
    if state.output and with_output:
        blocks.append(["The end of its output:", *(f"| {line}" for line in state.output.splitlines())])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)
