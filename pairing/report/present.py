"""The one account of a run's present state. The page, `status`, the report and the metrics all read it."""

import time
from dataclasses import replace

from pairing.attribution.attributions import attributions_of
from pairing.report.liveness import Life, Liveness, Present
from pairing.report.run_view import RunView, view_for
from pairing.store.state import RunState
from pairing.text import count
from pairing.verdict.judgement import Verdict

_SECONDS_OF_A_PAUSE = 30


def present_of(state: RunState, liveness: Liveness) -> Present:
    view, life = view_for(state), _life_of(state, liveness)
    verdict, reason, action = view.judgement.verdict, view.judgement.reason, view.judgement.action
    final = Present(life, view.judgement.word, view.rules.hosts(view.judgement), reason, action)
    trouble, finding = _trouble(view, liveness, final), view.finding(final)
    warning = liveness.warning or (_pause(state) if life == "running" and view.is_stepping_unsupervised else "")
    if finding or life == "ended" or verdict in (Verdict.FAULTY, Verdict.DIVERGED):
        return replace(finding or final, warning=trouble.reason if trouble else warning)
    status, reason = view.so_far(liveness)
    return trouble or replace(final, status=status, reason=reason, action="", warning=warning)


def _life_of(state: RunState, liveness: Liveness) -> Life:
    if state.ended:
        return "restarting" if liveness.is_restarting else "ended"
    if not liveness.is_alive:
        return "killed"
    return "stalled" if liveness.stalled else "attributing" if attributions_of(state).under_way else "running"


def _pause(state: RunState) -> str:
    last = state.training.last_step
    if not last or (idle := time.time() - last.time) < max(_SECONDS_OF_A_PAUSE, 3 * last.seconds):
        return ""
    return (
        f"For {idle:,.0f} s the job has come no further than step {last.step:,}. It is doing something else, or hangs."
    )


def _trouble(view: RunView, liveness: Liveness, final: Present) -> Present | None:
    state = view.state
    match final.life:
        case "killed":
            done = f" after {count(state.training.steps, 'step')}" if view.has_steps else ""
            return replace(final, status="killed", reason=f"The run was killed{done}.", action="this clears nothing")
        case "restarting":
            return replace(final, status="restarting", action="it resumes from its last checkpoint")
        case "stalled":
            stuck = [name for name, doing in liveness.nodes.items() if doing == "stalled"]
            hosts = list(map(view.host_named, stuck[:4]))
            reason = liveness.stalled + (" Nothing new is being compared." if state.compares else "")
            action = "look at that node; it is given up at --timeout" if stuck else "look at the run's processes"
            return replace(final, status="stalled", host=", ".join(hosts) or final.host, reason=reason, action=action)
    return None
