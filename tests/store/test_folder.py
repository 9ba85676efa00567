import json
import math

import pytest

from pairing.errors import UsageError
from pairing.report.result import result_json
from pairing.store.events import Ended
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.verdict.rules import judge
from tests.support.events import COMPARED, REFERENCE, SUSPECT, handshake, mismatch, step


def stored(tmp_path, events):
    folder = RunFolder.create(tmp_path / "run")
    for event in events:
        folder.append(event)
    return folder


def test_events_come_back_whole_though_repeats_are_left_out(tmp_path):
    events = [*handshake(), step(1), mismatch(2), step(2, math.inf, mismatched=COMPARED), step(3), step(4), Ended()]
    folder = stored(tmp_path, events)
    assert [event.model_dump() for event in folder.events()] == [event.model_dump() for event in events]
    assert folder.events_file.read_text().count('"compared"') == 1


def test_a_file_cut_at_any_byte_opens_and_never_passes(tmp_path):
    folder = stored(tmp_path, [*handshake(num_ranks=1), step(1), Ended()])
    whole = folder.events_file.read_bytes()
    assert judge(RunState.of(folder.events())).verdict == "match"
    for length in range(whole.index(b"\n") + 1, len(whole), 7):
        folder.events_file.write_bytes(whole[:length])
        assert judge(RunState.of(folder.events())).verdict == "inconclusive"


def test_a_damaged_line_is_named_and_not_skipped(tmp_path):
    folder = stored(tmp_path, [*handshake(), mismatch(1), step(1), Ended()])
    folder.events_file.write_text(folder.events_file.read_text().replace('"mismatch"', '"mis'))
    with pytest.raises(UsageError, match="line 6 is damaged"):
        list(folder.events())


def test_a_nan_is_strict_json_and_exceeds_every_limit():
    events = [*handshake(), step(1, losses={REFERENCE: 1, SUSPECT: math.nan}, noise_to_signal=math.nan), step(2)]
    result = json.loads(result_json(RunState.of(events)), parse_constant=pytest.fail)
    assert result["workers"]["suspect"]["losses"] == [None, 2] and result["wcnts"] > 1e300


@pytest.mark.parametrize("again", [slice(None), slice(1, None), slice(-2, None), slice(-1, None)])
@pytest.mark.parametrize("ending", [[], [Ended()]])
def test_doubled_events_are_refused(tmp_path, again, ending):
    events = [*handshake(), step(1), step(2), *ending]
    with pytest.raises(UsageError, match="repeats earlier events"):
        list(stored(tmp_path, events + events[again]).events())
