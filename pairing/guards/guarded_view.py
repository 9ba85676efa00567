"""What the outputs show of a user's job under guard."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pairing.guards.guarded_rules import GuardedRules, GuardsChosen
from pairing.guards.train_view import AlarmsView
from pairing.probe.keys import Role
from pairing.report.attribution_rows import attribution_result
from pairing.report.liveness import Liveness, Present
from pairing.report.run_view import Tested
from pairing.store.state import RunState
from pairing.verdict.judgement import Judgement


class GuardedView(AlarmsView):
    title, mode = "guarded training", "guarded"
    rules: GuardedRules

    def __init__(self, state: RunState) -> None:
        super().__init__(state, chosen.guards if (chosen := state.last(GuardsChosen)) else ())

    def finding(self, final: Present) -> Present | None:
        return final if self.judgement.verdict else None

    @property
    def is_stepping_unsupervised(self) -> bool:
        return True

    def so_far(self, liveness: Liveness) -> tuple[str, str]:
        return "guarding", self.judgement.reason

    def fields(self) -> dict[str, Any]:
        found = attribution_result(self.state, self.judgement.culprit) if self.rules.miscomputed() else None
        return super().fields() | {"attribution": found}

    def tested(self) -> Iterable[Tested]:
        """Each device is judged by the alarms that named a rank on it."""
        on_device = defaultdict(list)
        for joined in self.state.handshake.ranks[Role.SUSPECT].values():
            on_device[joined.host, joined.device].append(joined)
        steps, quiet = len(self.state.training.step_seconds), Judgement(None, "", "no fault seen", status="guarded")
        for (host, device), listed in on_device.items():
            ranks = {each.rank for each in listed}
            decided, seen = self.rules.miscomputed(ranks), self.rules.corruption(ranks)
            judgement, wrong = decided or seen or quiet, len({x.step for x in self._alarms if x.rank in ranks})
            counts, sighted = {"steps guarded": steps}, [(host, device)] if seen and not decided else []
            name = f"{host} {device.id}"
            yield Tested(name, tuple(listed), judgement, judgement.culprit, "steps", steps, wrong, counts, sighted)
