"""What the outputs show of a watch: what was found, what was covered, and what it cost."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from pairing.attribution.attributions import attributions_of
from pairing.attribution.in_words import describe_progress
from pairing.probe.keys import Role
from pairing.process import describe_exit
from pairing.report.attribution_rows import attribution_result, attribution_rows
from pairing.report.facts import describe_device
from pairing.report.liveness import Liveness, Present
from pairing.report.metrics import DEVICE_LABELS, HOST_LABELS
from pairing.report.panels import Table, Tile
from pairing.report.run_view import Measure, Rows, RunView, Tested
from pairing.report.schema import FirstDivergence
from pairing.store.state import RunState
from pairing.text import count
from pairing.verdict.judgement import Judgement
from pairing.watch.job.channel import Check
from pairing.watch.watch_events import JobEnded, NodeChecked, WatchBegan, WatchState
from pairing.watch.watch_result import CheckCounts, HitResult, WatchCoverage, WatchFields, hit_result
from pairing.watch.watch_rules import Suspicion, WatchRules, num_checks, suspicions_of, wrong_by_check

_HITS_SHOWN = 10
_CHECKS = (
    "`repeat` runs a kernel twice, and `reroute` runs it another way. `recompute` compares activation checkpointing's "
    "two forward passes, and `replicas` the weights that ranks should hold alike."
)
_NEVER_SEEN = "Python's own time, copies, and any kernel outside torch's dispatcher, such as Triton's or a CUDA graph's"


class WatchView(RunView):
    has_steps, result_fields, mode = False, WatchFields, "watch"
    csv_headers = {"checks": ("host", "check", "runs", "wrong"), "hits": tuple(HitResult.model_fields)}
    rules: WatchRules

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._watch, self._suspicions = state.part(WatchState), suspicions_of(state)
        self._work = self._watch.work

    def blame_rows(self) -> Rows:
        if not (self.judgement.verdict and (gravest := self.rules.gravest()) and gravest.concluded):
            return ()
        rows, culprit = [], self.judgement.culprit
        if culprit and culprit.device:
            core = "" if culprit.core is None else f", core {culprit.core} alone"
            rows.append(("culprit", f"{culprit.host}, rank {culprit.rank}, {describe_device(culprit.device)}{core}"))
        if (witness := gravest.concluded.witness) and gravest.hit.device:
            rows += [("the suspect", f"{gravest.hit.host}, {gravest.hit.device.id}"), ("the reference", witness)]
        return chain(rows, attribution_rows(self.state, culprit))

    def answer_rows(self) -> Rows:
        gravest = self.rules.gravest()
        for each in self._suspicions[:_HITS_SHOWN]:
            if not (gravest and (each.hit.host, each.hit.site) == (gravest.hit.host, gravest.hit.site)):
                yield each.outcome, each.describe() + (f": {each.concluded.detail}" if each.concluded else "")
        if len(self._suspicions) > _HITS_SHOWN:
            yield "also", f"{len(self._suspicions) - _HITS_SHOWN:,} more hits, which result.json lists"

    def details(self) -> list[tuple[str, str]]:
        coverage, wrong, began = self._coverage(), wrong_by_check(self.state), self.state.last(WatchBegan)
        made = (f"{check} {self._work.runs.get(check, 0):,} ({wrong[check]:,} wrong)" for check in Check)
        rows = [("checks", ", ".join(made))]
        if self._work.job_seconds:
            kernels = f"{coverage.kernels_checked:,} of {count(coverage.kernels, 'distinct kernel')}"
            budget = _percent(began.budget if began else 0)
            rows += [
                ("could be checked", f"{coverage.checkable:.0%} of the job's compute"),
                ("was checked", f"{_percent(coverage.checked)} of it, spread over {kernels}"),
                ("not seen", "; ".join([*coverage.unseen, _NEVER_SEEN])),
                ("cost", f"{_percent(self._overhead)} of the job's time; the budget is {budget}"),
            ]
        devices = [f"{host}, {describe_device(joined.device)}" for (host, _), joined in self._watch.ranks.items()]
        if ranks := self.state.handshake.ranks[Role.SUSPECT]:
            rows.append(("ranks", f"{len(ranks):,} of the job's {max(each.num_ranks for each in ranks.values()):,}"))
            rows.append(("devices", "; ".join(devices) if len(devices) <= 4 else f"{len(devices):,} in all"))
        rows += [("note", note) for note in dict.fromkeys(x for each in self._watch.ranks.values() for x in each.notes)]
        codes = dict.fromkeys(each.exit_code for each in self.state.all(JobEnded))
        return rows + [("the job", describe_exit(code)) for code in codes]

    def finding(self, final: Present) -> Present | None:
        if final.life != "stalled" or self.judgement.verdict or self.judgement.status == "suspicious":
            return final if self.judgement.status != "watched" else None
        reason = "The job is no longer watched while its coordinator gives no sign of life."
        return replace(final, status="unwatched", reason=reason, action="this clears nothing")

    @property
    def is_stepping_unsupervised(self) -> bool:
        return not self._watch.jobs_ended

    def so_far(self, liveness: Liveness) -> tuple[str, str]:
        if not num_checks(self.state):
            return "starting", "Nothing has been checked yet. Checks begin in the job's third step."
        return "watching", self.judgement.reason

    def tiles(self, liveness: Liveness, now: Present) -> Iterable[Tile]:
        coverage, active = self._coverage(), sum(map(self._is_active, self._watch.nodes.values()))
        doing = [f"{active:,} watched now" if now.life != "stalled" else "none known to be watched"]
        if found := attributions_of(self.state).under_way:
            doing.append(describe_progress(found))
        return [
            Tile("Job", f"step {self.state.training.steps:,}, {count(len(self._watch.nodes), 'node')}", doing),
            Tile("Checks", f"{num_checks(self.state):,}", [f"{sum(wrong_by_check(self.state).values()):,} wrong"]),
            Tile(
                "Could be checked",
                f"{coverage.checkable:.0%}",
                [f"{_percent(coverage.checked)} was checked"],
                coverage.checkable,
            ),
            Tile("Cost", _percent(self._overhead), ["of the job's time"]),
        ]

    def tables(self) -> Iterable[Table]:
        hits = [
            (
                f"{each.step:,}",
                each.host,
                "" if each.rank is None else str(each.rank),
                each.check,
                each.site,
                each.source or "",
                each.outcome,
                each.detail,
            )
            for each in map(hit_result, self._suspicions[-50:])
        ]
        nodes = [
            (
                each.host,
                self._standing(each),
                f"{sum(each.work.runs.values()):,}",
                f"{sum(wrong_by_check(self.state, each.node).values()):,}",
                _percent(each.work.share_of_the_job(each.work.own_seconds)),
            )
            for each in self._watch.nodes.values()
        ]
        caption = "A hit is a suspicion. Only a test that fails again accuses a device."
        return [
            Table("hits", "Hits", hits, ("Step", "Host", "Rank", "Check", "Of", "Line", "Outcome", "Why"), caption),
            Table("nodes", "Nodes", nodes, ("Host", "Now", "Checks", "Wrong", "Cost"), _CHECKS),
        ]

    def figures(self, liveness: Liveness) -> dict[str, Any]:
        return {"if_lost": "The job may no longer be watched."}

    def fields(self) -> dict[str, Any]:
        wrong, gravest = wrong_by_check(self.state), self.rules.gravest()
        fields = {
            "checks": {check: CheckCounts(runs=self._work.runs.get(check, 0), wrong=wrong[check]) for check in Check},
            "coverage": self._coverage(),
            "overhead": self._overhead,
            "hits": list(map(hit_result, self._suspicions)),
            "watched": bool(num_checks(self.state)) and not any(self.rules.why_unwatched()),
            "step_seconds": None,
        }
        if gravest and self.judgement.verdict:
            place = gravest.hit.model_dump(include={"step", "rank", "phase", "site", "source"})
            rest = {"op": gravest.hit.site, "ranks": (gravest.hit.rank,), "micro_batch": 0, "occurrence": 0}
            fields["first_divergence"] = FirstDivergence(**place, **rest, difference=None, inputs_equal=True)
            fields["attribution"] = attribution_result(self.state, self.judgement.culprit)
        return fields

    def measures(self) -> Iterable[Measure]:
        runs, wrong, active = Counter[tuple[str, ...]](), Counter[tuple[str, ...]](), dict[tuple[str, str], bool]()
        for host, check, num_runs, num_wrong in self._counts():
            runs[host, host, check] += num_runs
            wrong[host, host, check] += num_wrong
        for each in self._watch.nodes.values():
            active[each.host, each.host] = active.get((each.host, each.host), True) and self._is_active(each)
        yield Measure("checks_total", "A watch's checks.", (*HOST_LABELS, "check"), runs)
        yield Measure(
            "check_failures_total", "Those that failed. Each is only a suspicion.", (*HOST_LABELS, "check"), wrong
        )
        yield Measure("watch_active", "1 while all of a host's ranks are being checked.", HOST_LABELS, active)
        yield Measure("watch_overhead_ratio", "The share of the job's time that checks took.", (), {(): self._overhead})
        coverage = self._coverage()
        shares = {("checkable",): coverage.checkable, ("checked",): coverage.checked}
        yield Measure("watch_coverage_ratio", "Shares of the job's compute.", ("share",), shares)
        convicted = (each.concluded.convicted for each in self._suspicions if each.concluded)
        culprits = {(x.role, x.rank, x.host, x.host, x.device.id): 1 for x in convicted if x}
        yield Measure("culprit_info", "The node, and if known the device, that is at fault.", DEVICE_LABELS, culprits)

    def csv_rows(self) -> Iterable[tuple[str, Iterable[object]]]:
        yield from (("checks", row) for row in self._counts())
        yield from (("hits", vars(hit_result(each)).values()) for each in self._suspicions)

    def tested(self) -> Iterable[Tested]:
        """Each device is judged by its own hits."""
        quiet = Judgement(None, "No fault was seen on it.", "no fault seen", status="watched")
        doubtful = Judgement(None, "A check failed on its host, and singled out no device.", "", status="suspicious")
        tied = (host for each in self._suspicions if each.outcome != "software" for host in each.hit.tied)
        steps, in_doubt = self.state.training.steps, {*tied, *self.rules.unrecorded_by_host()}
        for (host, _), joined in self._watch.ranks.items():
            own = [each for each in self._suspicions if _device_of(each) == (host, joined.device.id)]
            decided = [each for outcome in ("faulty", "diverged") for each in own if each.outcome == outcome]
            judgement = self.rules.judge_one(decided[0]) if decided else doubtful if host in in_doubt else quiet
            wrong = len({each.hit.step for each in own if each.outcome != "software"})
            sighted = [(host, joined.device)] if wrong and not decided else []
            counts = {"steps watched": steps, "hits": len(own)}
            name = f"{host} {joined.device.id}"
            yield Tested(
                name, (joined,), judgement, judgement.culprit, "steps", max(steps, wrong), wrong, counts, sighted
            )

    @property
    def _overhead(self) -> float:
        return self._work.share_of_the_job(self._work.own_seconds)

    def _coverage(self) -> WatchCoverage:
        work = self._work
        checkable = work.share_of_the_job(work.checkable_seconds)
        return WatchCoverage(
            checkable=checkable,
            checked=min(work.share_of_the_job(work.checked_seconds), checkable),
            kernels=work.kernels,
            kernels_checked=work.kernels_checked,
            unseen=list(dict.fromkeys(name for each in self._watch.nodes.values() for name in each.unseen)),
        )

    def _counts(self) -> Iterator[tuple[str, Check, int, int]]:
        for each in self._watch.nodes.values():
            for check, num_wrong in wrong_by_check(self.state, each.node).items():
                yield each.host, check, each.work.runs.get(check, 0), num_wrong

    def _standing(self, node: NodeChecked) -> str:
        has_ended = node.node in self._watch.jobs_ended
        doing = "watched" if self._is_active(node) else "its job has ended" if has_ended else "not watched"
        culprit = self.judgement.culprit
        return f"faulty; {doing}" if culprit and culprit.host == node.host else doing

    def _is_active(self, node: NodeChecked) -> bool:
        return node.is_active and node.node not in self._watch.unwatched and not self._watch.has_stopped


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"


def _device_of(suspicion: Suspicion) -> tuple[str, str | None]:
    if suspicion.concluded and (convicted := suspicion.concluded.convicted):
        return convicted.host, convicted.device.id
    return suspicion.hit.host, suspicion.hit.device.id if suspicion.hit.device else None
