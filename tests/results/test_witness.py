from dataclasses import asdict

import pytest

from pairing.job.inventory import DeviceIdentity
from pairing.job.keys import Phase, Probe, ProbeKey
from pairing.job.options import Job
from pairing.job.watch import SCRIPT
from pairing.results.state import RunState
from pairing.results.streams import Ending, StreamWriter, read_streams
from pairing.results.trace import Manifest, Trace
from pairing.results.witness import vote
from tests.support.events import SUSPECT, handshake, mismatch


@pytest.mark.parametrize(
    ("recorded_on", "is_script", "phase", "site", "against"),
    [
        ("third", False, Phase.FORWARD, "loss", SUSPECT),
        ("flagged", False, Phase.FORWARD, "head", SUSPECT),
        ("good", False, Phase.FORWARD, "head", None),
        ("third", True, Phase.FORWARD, "head", SUSPECT),
        ("third", True, Phase.FORWARD, "loss", None),
        ("third", True, Phase.UPDATE, "head.weight", None),
    ],
)
def test_a_trace_vouches_neither_for_its_own_node_nor_for_a_scripts_data(
    tmp_path, recorded_on, is_script, phase, site, against
):
    environment = {SCRIPT: "same"} if is_script else {}
    header = {"host": recorded_on, "device": asdict(DeviceIdentity("cpu", "a", "a")), "environment": environment}
    writer = StreamWriter(tmp_path, 0, header)
    writer.add(Probe(ProbeKey(1, 0, phase, site, 0, 0), 0, 1, 0, digest=7))
    writer.close(Ending())
    started, *joined = handshake(num_ranks=1)
    state = RunState.of([started, *(each.model_copy(update={"environment": environment}) for each in joined)])
    first = mismatch(1, rank=0, ordinal=0, phase=phase, site=site, reference_digest=7, suspect_digest=8)
    assert vote(Trace(Manifest(job=Job()), read_streams(tmp_path)), state, first).against is against
