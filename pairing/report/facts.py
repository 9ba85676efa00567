"""What a run's steps measured and covered, as labelled rows for the terminal, the page and the vendor."""

import math
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pairing.compare.mismatch import Mismatch
from pairing.hardware.inventory import Device
from pairing.probe.keys import Role
from pairing.store.diagnoses import Covered, Diagnosed
from pairing.store.events import Scores
from pairing.store.findings import BitErrors
from pairing.store.handshake import in_environment
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from pairing.text import count, printable
from pairing.verdict.judgement import Culprit, Judgement, Verdict
from pairing.verdict.rules import length_of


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


def culprit_row(culprit: Culprit, name: str = "") -> tuple[str, str]:
    """With no name, it goes by its role too."""
    where = f"rank {culprit.rank}, {describe_device(culprit.device)}" if culprit.device else "device not known"
    core = "" if culprit.core is None else f", core {culprit.core}{' alone' if culprit.attribution else ''}"
    by_role = f"the {culprit.role}, {culprit.name or 'host not known'}"
    return "culprit", f"{name or by_role}, {where}{core}"


def diagnosis_rows(found: Diagnosed) -> Iterator[tuple[str, str]]:
    cause = found.cause
    if found.source and (found.op_source or not found.op):
        yield "line", found.source
    if found.op:
        yield "operator", f"{found.op} at {found.op_source or found.source or 'an unknown line'}"
    if found.is_from_eager_rerun:
        yield "placed", "by a rerun without torch.compile"
    if difference := found.difference:
        largest = number(difference.largest)
        yield "difference", f"{difference.elements:,} of {difference.size:,} elements, by up to {largest}"
    yield "cause", f"{cause.kind}, {'confirmed' if cause.confirmed else 'not confirmed'}: {cause.detail}"
    yield "fix" if cause.confirmed else "to try", cause.fix


def describe_place(mismatch: Mismatch) -> str:
    return f"step {mismatch.step}, rank {mismatch.rank}, {mismatch.phase} {mismatch.site}"


def culprits_bit_errors(state: RunState, culprit: Culprit | None) -> tuple[BitErrors, str]:
    """With whose departure they are. The stored ones are always the suspect's from the reference."""
    role, errors = culprit.role if culprit else Role.SUSPECT, state.findings.bit_errors
    whose = f"from the {state.kind.name_of(role.peer)}'s value to the {state.kind.name_of(role)}'s"
    return errors if role is Role.SUSPECT else errors.reversed(), whose


def measurement_rows(state: RunState, judgement: Judgement) -> Iterator[tuple[str, str]]:
    if state.findings.first and (equal := state.findings.first.mismatch.inputs_equal) is not None:
        yield "its inputs", "equal" if equal else "already differ"
    if (mismatched := state.findings.mismatched_overall()).tensors:
        are_all_measured = state.findings.isolates_errors and mismatched.elements
        elements = f", {count(mismatched.elements, 'element')}" if are_all_measured else ""
        yield "mismatched", count(mismatched.tensors, "tensor") + elements
    if state.findings.bit_errors.elements:
        errors, whose = culprits_bit_errors(state, judgement.culprit)
        yield "values", f"{errors.describe()} ({whose})"
    if state.training.wcnts is not None:
        meaning = "the worst-case noise-to-signal: the size of the gradient's error ÷ its own, at the worst step"
        yield "wcnts", f"{number(state.training.wcnts)}, {meaning}"
    if state.training.last_drift:
        yield "drift", f"{number(state.training.last_drift.drift)} at step {state.training.last_drift.step}"
    if scores := state.last(Scores):
        accuracy = ", ".join(f"{name} {share:.1%}" for name, share in sorted(scores.accuracy.items()))
        yield "accuracy", f"{accuracy} on {scores.questions:,} questions"
        shares = ", ".join(f"{name} {share:.1%}" for name, share in sorted(scores.disagreement.items()))
        yield "disagreement", f"{shares} with the reference's answers"


def coverage_rows(state: RunState, judgement: Judgement) -> Iterator[tuple[str, str]]:
    if (compared := state.findings.compared.overall()).tensors:
        yield "compared", f"{compared.tensors:,} tensors, {compared.elements:,} elements, {length_of(state)}"
    if judgement.verdict in (Verdict.FAULTY, Verdict.DIVERGED) and state.ended and state.ended.cut_short:
        yield "stopped early", state.ended.cut_short
    for failed in state.interruptions:
        yield "resumed", f"after the {failed.role} {failed.detail}" if failed else "after a stop"
    if covered := state.last(Covered):
        ranks = count(len(state.handshake.ranks[state.kind.roles[-1]]), "rank")
        sites = f"{count(covered.modules, 'module')}, {count(covered.parameters, 'parameter')}"
        yield "covered", f"{ranks}, {sites}; phases: {', '.join(covered.phases) or 'none'}"
        yield from (("note", note) for note in covered.notes)
    for role, side in state.handshake.ranks.items():
        for note in dict.fromkeys(note for joined in side.values() for note in joined.notes):
            yield "note", f"{state.kind.name_of(role)}: {note}"
    if judgement.verdict is Verdict.MATCH:
        for name, (ours, theirs) in state.handshake.differences(in_environment).items():
            yield "note", f"the bits agree though {name} differs: {ours} against {theirs}"
    if (share := waiting_share(state)) is not None:
        yield "waiting", f"the suspect idled for {share:.1%} of its time in {state.job.mode} mode"
    for role in state.kind.roles:
        if (losses := state.training.losses[role]) and not state.job.has_rounds:
            spikes = state.training.spikes[role]
            note = f", {count(len(spikes), 'spike')} from step {spikes[0]}" if spikes else ""
            yield (
                f"{state.kind.name_of(role)} loss" if state.compares else "loss",
                f"{losses[0]:.4f} → {losses[-1]:.4f}{note}",
            )
    if not state.compares and (digest := state.training.final_digests.get(Role.REFERENCE)):
        yield "final digest", digest
    if compared.tensors:
        tested, untested = state.handshake.devices(state.kind.roles[-1])
        yield "tested", "; ".join(map(describe_device, tested))
        yield "not tested", "; ".join(map(describe_device, untested)) or "no other device found"
    for spec in state.injected:
        yield "injected", spec


def waiting_share(state: RunState) -> float | None:
    seconds = state.training.stepping_seconds
    return state.training.waiting_seconds / seconds if seconds and state.kind is RunKind.PAIR else None


def as_table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Plain lines that are never wrapped, so that they can be pasted and searched."""
    table, console = Table.grid(padding=(0, 2)), Console(width=1 << 16)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return ["".join(part.text for part in line).rstrip() for line in console.render_lines(table, pad=False) if line]
