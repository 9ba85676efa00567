"""The verdict in the forms that CI systems read: JUnit XML, and GitHub's summary and annotations."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TextIO
from xml.etree import ElementTree

from pairing.errors import file_errors
from pairing.probe.keys import Role
from pairing.report.run_view import view_for
from pairing.report.summary import headline, summary
from pairing.store.state import RunState
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import judge
from pairing.verdict.warnings import causes_of

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Case:
    name: str
    outcome: Literal["system-out", "failure", "error"]
    text: str
    attributes: dict[str, str] = field(default_factory=dict)
    seconds: float = 0

    @classmethod
    def of(cls, state: RunState) -> "Case":
        judgement, name = judge(state), view_for(state).passes_if
        seconds = state.ended.time - state.started.time if state.ended else 0
        if not judgement.exit_code:
            return cls(name, "system-out", summary(state), seconds=seconds)
        found_fault = judgement.verdict in (Verdict.DIVERGED, Verdict.FAULTY)
        attributes = {"type": str(judgement.verdict), "message": _NOT_XML.sub("", judgement.reason)}
        return cls(name, "failure" if found_fault else "error", summary(state), attributes, seconds)


def write_junit(path: Path, cases: Sequence[Case]) -> None:
    outcomes = Counter(case.outcome for case in cases)
    counts = {"tests": str(len(cases)), "failures": str(outcomes["failure"]), "errors": str(outcomes["error"])}
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", counts, name="pairing")
    for case in cases:
        parent = ElementTree.SubElement(
            suite, "testcase", classname="pairing", name=case.name, time=f"{case.seconds:.1f}"
        )
        ElementTree.SubElement(parent, case.outcome, case.attributes).text = _NOT_XML.sub("", case.text)
    with file_errors(f"--junit {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree.ElementTree(suites).write(path, encoding="utf-8", xml_declaration=True)


def report_to_github(state: RunState, commands: TextIO, summary_file: str | None) -> None:
    judgement = judge(state)
    annotations = [
        (found.source, f"{found.cause.kind}: {found.cause.detail}. Fix: {found.cause.fix}")
        for found in causes_of(state)
    ]
    if (first := state.findings.first) and (found := first.mismatch.departure):
        annotations.append((found.sources.get(Role.SUSPECT), found.pattern))
    for source, message in (annotations or [(None, headline(state))]) if judgement.exit_code else []:
        properties = {"title": f"Pairing: {judgement.verdict}"}
        if source:
            properties["file"], _, properties["line"] = source.rpartition(":")
        listed = ",".join(f"{name}={_escape(value, ':,')}" for name, value in properties.items())
        print(f"::error {listed}::{_escape(f'{judgement.reason} {message}')}", file=commands)
    if summary_file:
        # An indented block is literal text, whatever a module or a failing script has put in it.
        block = "".join(f"    {line}\n" for line in summary(state).splitlines())
        with file_errors(summary_file), open(summary_file, "a", encoding="utf-8", errors="replace") as file:
            file.write(f"### Pairing: {judgement.word}\n\n{block}\n")


def _escape(text: str, also: str = "") -> str:
    return re.sub(f"[%\r\n{also}]", lambda match: f"%{ord(match[0]):02X}", text)
