"""A recording that is cut short keeps its finished steps, and a trace that is damaged is refused."""

import sys
import zipfile
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.compare.streams import TRACE_LINK, StepEnd, StreamWriter
from pairing.compare.trace import Manifest, begin_trace, open_trace
from pairing.config.job import Job
from pairing.errors import UsageError
from pairing.probe.keys import Phase, Probe, ProbeKey
from tests.support.programs import ROOT
from tests.support.scripts import written_script

RELEASED = ROOT / "tests/stored/release-484982f/script.trace"


@pytest.mark.parametrize(("end", "code"), [("1 / 0", 14), ("os.kill(os.getpid(), 9)", 13), ("os._exit(3)", 14)])
def test_a_job_that_fails_leaves_a_trace_of_its_finished_steps(command_here, tmp_path, end, code):
    script = partial(written_script, tmp_path, steps=6)
    recorded = command_here("record", "--trace", "t", *script(each_step=f"if step == 4: {end}"), out="recorded")
    assert recorded.code == code and "3 steps" in recorded.stderr
    same = command_here("verify", "--trace", "t", *script(), out="same")
    assert (same.code, same.result["steps"]) == (0, 3) and "failed or was killed after step 3" in same.stdout
    other = command_here("verify", "--trace", "t", *script(each_step="scale = 1 + (step == 2)"), out="other")
    assert (other.code, other.first) == (10, (3, 0, "input", "Sequential"))


def test_a_script_with_no_optimizer_keeps_its_backward_passes(command_here, tmp_path):
    (tmp_path / "passes.py").write_text("""import sys, torch
for number in range(5):
    assert number != int(sys.argv[1])
    torch.nn.Tanh()(torch.full((2,), 0.1 * number, requires_grad=True)).sum().backward()""")
    command = ("--trace", "t", "--", sys.executable, "passes.py")
    assert command_here("record", *command, "2", out="recorded").code == 14
    assert [command_here("verify", *command, last, out=last).code for last in "91"] == [0, 14]


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    """Its bytes, and their number when both ranks had finished each step."""
    begin_trace(path := (folder := tmp_path_factory.mktemp("streams")) / TRACE_LINK, Manifest(job=Job()))
    writers, sizes = [StreamWriter(folder, rank, {}) for rank in (0, 1)], []
    for step in range(1, 5):
        for rank, writer in enumerate(writers):
            writer.add([Probe(ProbeKey(step, 0, Phase.FORWARD, "site", 0, rank), 0, 1, 0, 10 * step + rank)])
            writer.end_step(StepEnd(step, complete=True))
        sizes.append(path.stat().st_size)
    return path.read_bytes(), sizes


def digests_in(content, folder):
    (path := folder / "trace").write_bytes(content)
    try:
        return [[probe.digest for probe in stream] for stream in open_trace(path).streams.values()]
    except UsageError:
        return None


def first_steps(count):
    return [[10 * step + rank for step in range(1, count + 1)] for rank in (0, 1)] if count else None


@given(st.data())
def test_a_kill_at_any_byte_leaves_just_the_steps_that_all_ranks_finished(unfinished, tmp_path_factory, data):
    content, sizes = unfinished
    cut = data.draw(st.integers(0, len(content)) | st.sampled_from(sizes))
    assert digests_in(content[:cut], tmp_path_factory.mktemp("cut")) == first_steps(sum(size <= cut for size in sizes))


@given(st.data())
def test_a_flipped_bit_in_an_unfinished_trace_never_changes_a_digest(unfinished, tmp_path_factory, data):
    content = bytearray(unfinished[0])
    content[data.draw(st.integers(content.index(b"\n"), len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert digests_in(content, tmp_path_factory.mktemp("flipped")) in map(first_steps, range(5))


def lines_doubled(stream):
    lines = stream.splitlines(keepends=True)
    return b"".join(lines[:-1] + lines[1:])


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("members", "said"),
    [
        (lambda manifest, stream: [manifest, stream * 2], "damaged"),
        (lambda manifest, stream: [manifest, lines_doubled(stream)], "damaged"),
        (lambda manifest, stream: [manifest, stream, stream], "damaged"),
        (lambda manifest, stream: [manifest, b"\n" * (1 << 20) + stream], "damaged"),
        (lambda manifest, stream: [manifest, stream + b"\n" * (1 << 20)], "damaged"),
        (lambda manifest, stream: [manifest + b" " * (17 << 20), stream], "its manifest unpacks to over the limit"),
    ],
)
def test_a_doubled_or_padded_trace_is_refused(tmp_path, members, said):
    with zipfile.ZipFile(RELEASED) as whole, zipfile.ZipFile(tmp_path / "t", "w", zipfile.ZIP_DEFLATED) as damaged:
        manifest, *streams = members(*map(whole.read, names := whole.namelist()))
        damaged.writestr(names[0], manifest)
        for stream in streams:
            damaged.writestr(names[1], stream)
    with pytest.raises(UsageError, match=said):
        open_trace(tmp_path / "t")
