"""What the outputs show of a pair."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pairing.attribution.attributions import attributions_of
from pairing.attribution.in_words import describe_progress
from pairing.builtin.job_workload import StateChecked
from pairing.config.options import as_flags
from pairing.pair.verdict.evidence import odd_result_of
from pairing.probe.keys import Role
from pairing.report.attribution_rows import attribution_result
from pairing.report.facts import as_table, number
from pairing.report.liveness import Present
from pairing.report.panels import Table
from pairing.report.result import by_site_kind
from pairing.report.run_view import RunView, Tested
from pairing.store.state import RunState
from pairing.verdict.judgement import Verdict

_ON_SITES = "Frequency is the share of elements that were wrong. Severity is their mean relative error, at its worst."
_RECENT_SHOWN = 20


class PairView(RunView):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self.heat = "mismatches" if state.findings.isolates_errors else "firsts"

    @property
    def title(self) -> str:
        return f"{self.state.job.mode} pair"

    def lines_after_the_facts(self) -> list[str]:
        """The phases and kinds of site that had mismatches."""
        rows = [
            (row.phase, row.kind, f"{wrong:,} of {row.compared.tensors:,}", number(row.frequency), number(row.severity))
            for row in by_site_kind(self.state.findings)
            if (wrong := row.mismatched.tensors)
        ]
        if self.state.findings.drifted_apart or not rows:  # After that, everything differs.
            return []
        return [*as_table([("phase", "site kind", "tensors", "frequency", "severity"), *rows]), _ON_SITES]

    def finding(self, final: Present) -> Present | None:
        state, findings, attributions = self.state, self.state.findings, attributions_of(self.state)
        is_open = self.judgement.verdict is Verdict.DIVERGED and not state.ended and final.life != "killed"
        if not (is_open and findings.first and state.job.max_replays):
            return None
        doing, is_checked = "both sides are computing it again", state.all(StateChecked)
        if found := attributions.under_way:
            if findings.replays or found.block_tries or found.operator:
                doing = f"attribution is under way: {describe_progress(found)}"
        elif not state.workload.replays_in_place:
            doing = "once the script has ended, both sides rerun it up to there"
        elif findings.replays or attributions.all or (is_checked and not findings.in_step(state.training.steps + 1)):
            return None
        reason = f"The sides first differ at {findings.first}; {doing}."
        return replace(final, status="investigating", reason=reason, action="wait for the verdict")

    def tables(self) -> Iterable[Table]:
        rows, findings = [], self.state.findings
        for each in list(reversed(findings.recent))[:_RECENT_SHOWN]:
            sizes = (f"{found.elements:,}", number(found.severity)) if (found := each.difference) else ("–", "–")
            rows.append((str(each.step), str(each.rank), each.phase, each.site, *sizes))
        caption = "Severity is the mean relative error of a tensor's wrong elements. "
        caption += "A dash means that it was not measured."
        if findings.drifted_apart:
            caption += " From the step at which the weights parted, these follow from the first."
        header = "Step", "Rank", "Phase", "Site", "Wrong elements", "Severity"
        return [Table("recent", "Recent mismatches", rows, header, caption)]

    def fields(self) -> dict[str, Any]:
        attribution = attribution_result(self.state, self.judgement.culprit) if self.state.findings.first else None
        return {"mode": self.state.job.mode, "attribution": attribution}

    def tested(self) -> Iterable[Tested]:
        state, odd = self.state, odd_result_of(self.state)
        for role in reversed(Role):
            side = self._side(role, f"{state.hosts(role)} ({role})")
            ranks = [each for each in side.ranks if odd and odd.role is role and each.rank in odd.sources]
            yield replace(side, sighted=[(each.host, state.workload.device_in_question(each)) for each in ranks])

    def commands(self, trace: Path) -> str:
        """A defect that both sides share cannot show, so they use the same nodes."""
        state = self.state
        # The workers know a script's command, and the handshake has its label.
        scripts = [joined.environment.get("command") for joined in state.handshake.ranks[Role.SUSPECT].values()]
        command = f" -- {scripts[0]}" if scripts and scripts[0] else ""
        flags = shlex.join([*as_flags(state.job), *(["--trace", trace.name] if trace.exists() else [])])
        text = "# On two nodes, with the same PAIRING_TOKEN in each environment:\n"
        text += f"pairing coordinator --listen HOST:7411 {flags}\n"
        for role in Role:
            text += f"pairing worker --role {role} --coordinator HOST:7411{command}  # on {state.hosts(role)!r}\n"
        if state.started.command_line[:1] != ("coordinator",) or state.injected:
            text += f"\n# Or with both sides on one node:\npairing run {flags}{command}\n"
        return text
