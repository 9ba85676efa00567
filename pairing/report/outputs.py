"""The files that every run leaves in its folder when it ends: its result, and its page."""

from contextlib import suppress

from pairing.report.liveness import Liveness
from pairing.report.page import report_page
from pairing.report.page_data import inner_views, view_of
from pairing.report.result import result_json
from pairing.report.run_view import view_for
from pairing.report.sharing import without_commands
from pairing.store.folder import REPORT_FILE, RESULT_FILE, RunFolder
from pairing.store.state import RunState


def write_outputs(state: RunState, folder: RunFolder) -> None:
    folder.write(RESULT_FILE, result_json(state).encode())
    with suppress(OSError):  # The verdict is on record, and `pairing report` can make the page later.
        write_report(state, Liveness(is_alive=False), folder)


def write_report(state: RunState, liveness: Liveness, folder: RunFolder) -> None:
    path = folder.path.resolve()
    inner = inner_views(path, view_for(state).inner_runs(), without_commands)
    folder.write(REPORT_FILE, report_page(view_of(state, liveness, path) | {"inner": inner}).encode())
