"""A sweep's trace: the majority's digest of each round, and the environment that gave them."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from pairing.compare.streams import Ending, StepEnd, StreamWriter
from pairing.compare.trace import Manifest, Trace, write_trace
from pairing.config.comparison import Comparison, updated
from pairing.errors import UsageError
from pairing.probe.keys import Role, WorkloadKind
from pairing.store.from_streams import joined_events
from pairing.store.handshake import Joined
from pairing.store.kinds import RunKind, workload_class
from pairing.store.state import RunState
from pairing.sweep.disputes import Disputes
from pairing.sweep.node_verdicts import judge_nodes
from pairing.sweep.nodes import Node, sweep_of
from pairing.verdict.judgement import Verdict

MAX_TRACE_ROUNDS = 10_000


def node_to_save(state: RunState) -> Node | None:
    """One of the largest group, each of whose digests another node gave too. A majority may have been convicted."""
    disputes = Disputes(sweep_of(state))
    matching = (node for node, judgement in judge_nodes(state).items() if judgement.verdict is Verdict.MATCH)
    confirmed = (node for node in matching if not disputes.unconfirmed_rounds(node))
    return max(confirmed, key=lambda node: (len(disputes.group_of(node)), node.rounds_compared), default=None)


def save_trace(path: Path, job: Comparison, node: Node, majorities: Sequence[int]) -> None:
    places = range(1, min(node.rounds_compared, MAX_TRACE_ROUNDS) + 1)
    digests = [node.dissent.get(place, majorities[place - 1]) for place in places]
    job = updated(job, preset=None, duration=None, rounds=len(digests))
    with tempfile.TemporaryDirectory(prefix="pairing-") as streams:
        for joined in node.ranks:
            stream = StreamWriter(Path(streams), joined.rank, joined.model_dump(mode="json"))
            stream.end_step(StepEnd(0, complete=True))
            stream.close(Ending())
        write_trace(path, Manifest(job=job, rounds=digests), Path(streams))


def ranks_in(trace: Trace) -> tuple[Joined, ...]:
    """A command's label means nothing outside its own run."""
    return tuple(
        each.model_copy(update={"environment": {k: v for k, v in each.environment.items() if k != "command"}})
        for each in joined_events(Role.SUSPECT, trace.streams)
    )


def job_against(trace: Trace, asked: Comparison, has_command: bool) -> Comparison:
    """The trace's job, under the options that were given."""
    if (workload := ranks_in(trace)[0].workload) is WorkloadKind.BUILT_IN and has_command:
        raise UsageError(f"--trace {trace.path} is of the built-in job, so it takes no command")
    given = workload_class(workload).accept(asked, RunKind.SWEEP).model_dump(include=asked.model_fields_set)
    # A longer run begins the trace's rounds again. A script's are all the same launch.
    cycle = {"round": range(1, len(trace.manifest.rounds) + 1)} if workload is WorkloadKind.BUILT_IN else {}
    return updated(trace.manifest.job, **cycle | ({"rounds": None} if asked.duration else {}) | given)
