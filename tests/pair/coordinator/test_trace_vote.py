import pytest

from pairing.compare.streams import Ending, StreamWriter, read_streams
from pairing.compare.trace import Manifest, Trace
from pairing.config.job import Job
from pairing.hardware.inventory import Device, System
from pairing.pair.coordinator.trace_vote import vote
from pairing.probe.keys import Phase, Probe, ProbeKey, WorkloadKind
from pairing.store.state import RunState
from tests.support.events import REFERENCE, SUSPECT, changed, handshake, mismatch

NODES = changed(handshake(num_ranks=1), REFERENCE, system=System(name="Node-3.cluster.local", boot_id="3"))
NODES = changed(NODES, SUSPECT, system=System(name="node-17.cluster.local", boot_id="17"))
GPUS = [Device(kind="cuda", id=f"GPU-{name}") for name in ("good-0", "flagged-0")]
ONE_NODE = changed(handshake(num_ranks=1), host="one", system=System(name="one", boot_id="1"), host_devices=GPUS)


def outvoted(folder, start, phase=Phase.FORWARD, **header):
    """The trace agrees with the reference."""
    header = {"host": "third", "device": {"kind": "cuda", "id": "GPU-third"}} | header
    writer = StreamWriter(folder, 0, header)
    writer.add([Probe(ProbeKey(1, 0, phase, "head", 0, 0), 0, 1, 0, digest=7)])
    writer.close(Ending())
    first = mismatch(1, rank=0, ordinal=0, phase=phase, site="head", reference_digest=7, suspect_digest=8)
    return vote(Trace(Manifest(job=Job()), read_streams(folder)), RunState.of(start), first).against


@pytest.mark.parametrize(
    ("start", "header", "against"),
    [
        (NODES, {}, SUSPECT),
        (NODES, {"host": "flagged"}, SUSPECT),
        (NODES, {"system": {"name": "node-30.cluster.local", "boot_id": "30"}}, SUSPECT),
        (NODES, {"host": "good"}, None),
        (NODES, {"host": "node-3.cluster.local"}, None),
        (NODES, {"system": {"name": "node-3", "boot_id": "before a reboot"}}, None),
        (NODES, {"system": {"name": "another-container", "boot_id": "3"}}, None),
        (NODES, {"device": {"kind": "cuda", "id": "GPU-good-1"}}, None),
        (ONE_NODE, {"host": "one", "system": {"name": "one", "boot_id": "1"}}, SUSPECT),
        (ONE_NODE, {"host": "one", "device": {"kind": "cuda", "id": "GPU-good-0"}}, None),
    ],
)
def test_a_trace_never_vouches_for_the_machine_that_recorded_it(tmp_path, start, header, against):
    assert outvoted(tmp_path, start, **header) is against


@pytest.mark.parametrize("phase", Phase)
def test_a_trace_does_not_vote_on_a_script(tmp_path, phase):
    assert outvoted(tmp_path, changed(NODES, workload=WorkloadKind.SCRIPT), phase, workload="script") is None


@pytest.mark.parametrize(
    ("software", "against"), [({"cuBLAS": "13.0"}, None), ({"cuBLAS": "13.1"}, SUSPECT), ({}, SUSPECT)]
)
def test_a_trace_with_another_library_does_not_vote_and_one_that_does_not_say_does(tmp_path, software, against):
    assert outvoted(tmp_path, changed(NODES, software={"cuBLAS": "13.1"}), software=software) is against
