"""What attribution found: as the result's fields, and as rows for the terminal, the page and the vendor."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from pairing.attribution.attributions import Attribution, IsolatedOperator, Tries, attributions_of
from pairing.attribution.in_words import describe_progress
from pairing.attribution.operator_tests import (
    ErrorRate,
    ResultCounts,
    devices_of,
    error_rate,
    has_erred_again,
    own_counts,
    right_result,
)
from pairing.probe.keys import Role
from pairing.report.schema import AttributionResult, DeviceRate, OperatorRate, WrongValues
from pairing.store.findings import BitErrors
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit


def leading_attribution(state: RunState, culprit: Culprit | None) -> Attribution | None:
    """The one that convicted, or else the first with a reproducer or an operator, or else the latest."""
    attributions = attributions_of(state).all
    isolated = iter(sorted((each for each in attributions if each.operator), key=lambda each: not each.reproducer))
    return (culprit and culprit.attribution) or next(isolated, attributions[-1] if attributions else None)


def attribution_result(state: RunState, culprit: Culprit | None) -> AttributionResult:
    found, role = leading_attribution(state, culprit), culprit.role if culprit else None
    rates = {each.value: _rate(error_rate(found, each, role) if found else ErrorRate(0, 0)) for each in Role}
    operator, errors = found and found.operator, _bit_errors(found, role)
    return AttributionResult(
        evidence=sorted({each.kind for each in culprit.evidence}) if culprit else [],
        stage=found and (attributions_of(state).under_way or found).stage,
        op=operator and operator.name,
        dtype=operator and operator.dtype,
        obstacle=(found and found.obstacle) or None,
        devices=[_device_rate(found, each, role) for each in found.tries] if found else [],
        values=errors and WrongValues.of(errors),
        **rates,
    )


def _rate(rate: ErrorRate) -> OperatorRate:
    return OperatorRate(runs=rate.runs, wrong=rate.wrong, interval=rate.interval)


def _device_rate(found: Attribution, tries: Tries, culprit: Role | None) -> DeviceRate:
    counts = ResultCounts.of([tries])
    right = right_result(found, culprit, tries.role) if tries.threads == 1 else counts.usual
    return DeviceRate(**vars(tries) | vars(_rate(ErrorRate(tries.runs, counts.other_than(right)))))


def _bit_errors(found: Attribution | None, culprit: Role | None) -> BitErrors | None:
    """The culprit's departure from the right value, in one run."""
    if not (found and culprit and (difference := found.differences.get(culprit))):
        return None
    (errors := BitErrors()).add(difference)
    return errors


def describe_shapes(shapes: tuple[tuple[int, ...], ...]) -> str:
    return ", ".join("×".join(map(str, shape)) or "a scalar" for shape in shapes) or "no tensor"


def _describe_operator(operator: IsolatedOperator) -> str:
    where = f", at {operator.source}" if operator.source else ""
    return f"{operator.name}, {operator.dtype}, on {describe_shapes(operator.shapes)}{where}"


def _describe_rate(rate: ErrorRate) -> str:
    low, high = (f"{100 * each:.3g}%" for each in rate.interval)
    return f"{rate.wrong:,} of {rate.runs:,} runs, {100 * rate.wrong / max(rate.runs, 1):.3g}% (95%: {low} to {high})"


def reproducer_command(culprit: Culprit | None, *folders: str) -> str:
    """With no --device it tries each in turn."""
    device = f" --device cpu:{culprit.core}" if culprit and culprit.core is not None else ""
    return f"python {PurePosixPath(*folders, 'repro.py')}{device}"


def attribution_rows(state: RunState, culprit: Culprit | None, within: str = "") -> Iterator[tuple[str, str]]:
    """`within` is the run's folder inside the one that the reader has."""
    leading = leading_attribution(state, culprit)
    if leading and leading.operator:
        yield from _operator_rows(leading, leading.operator, culprit)
    if culprit:
        yield from _evidence_rows(culprit)
    for found in attributions_of(state).all:
        if found is not leading and found.operator:
            yield "also", f"rank {found.operator.rank}: {_describe_operator(found.operator)}"
        if reproducer := found.reproducer:
            inputs = "REAL inputs, which may hold weights or data" if reproducer.has_real_inputs else "random inputs"
            where = "both sides" if reproducer.against == "bits" else "that device alone"
            command = reproducer_command(culprit if found is leading else None, within, reproducer.folder)
            yield "reproducer", f"`{command}`, in the run folder; it was tried on {where}, with {inputs}"
        if found.is_under_way:
            yield "attribution", f"under way: {describe_progress(found)}"
        elif found.obstacle:
            yield "attribution", found.obstacle


def _evidence_rows(culprit: Culprit) -> Iterator[tuple[str, str]]:
    """Replays read alike, so the first stands for the rest."""
    by_kind: dict[str, dict[str, None]] = defaultdict(dict)
    for each in culprit.evidence:
        by_kind[each.kind][each.statement] = None
    for kind, (first, *later) in by_kind.items():
        if kind == "replay" and later:
            yield "evidence", f"{kind}: {first} (the first of {len(later) + 1} such replays)"
        else:
            yield from (("evidence", f"{kind}: {statement}") for statement in (first, *later))


def _operator_rows(
    found: Attribution, operator: IsolatedOperator, culprit: Culprit | None
) -> Iterator[tuple[str, str]]:
    role = culprit.role if culprit else None
    yield "operator", _describe_operator(operator)
    knows_the_right_result = role and has_erred_again(found, role)
    label = "wrong" if knows_the_right_result else "unlike its usual result"
    for each in sorted(Role, key=lambda each: each is not role):
        if own_counts(found, each).runs:
            rate = error_rate(found, each, role)
            if rate.wrong or knows_the_right_result:
                yield f"on the {each}", f"{label} in {_describe_rate(rate)}"
            else:
                yield (
                    f"on the {each}",
                    f"the same result in all {rate.runs:,} runs, which does not show that it is right",
                )
    if errors := _bit_errors(found, role):
        size = found.differences[role].size if role else 0
        yield "wrong bits", f"{errors.elements:,} of {size:,} elements in one run: {errors.describe()}"
    if role and len(devices := devices_of(found, role)) > 1:
        erring = [each for each in devices if _device_rate(found, each, role).wrong]
        kind = "devices" if devices[0].core is None else "cores"
        yield kind, f"{len(erring)} of the {len(devices)} that were tried on the {role}'s host gave a wrong result"
