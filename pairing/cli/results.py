"""`pairing status`, `pairing serve`, `pairing report` and `pairing history`"""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pairing.cli.flags import PAGE, JsonFlag, PageFlags
from pairing.config.network import Security
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import UsageError, file_errors
from pairing.text import printable

if TYPE_CHECKING:
    from pairing.report.status import Status

_SCHEMES = "http://", "https://"


def status(*runs: str, as_json: JsonFlag = False) -> int:
    """Print the verdict so far, and exit with its code. With several runs, print a row for each node.

    Args:
        runs: Run folders, or the addresses of live pages.
        as_json: Print the result object, or a list of them.
    """
    from pairing.report.facts import as_table
    from pairing.report.status import ROW_HEADER, Status, read_run
    from pairing.verdict.judgement import GRAVEST_FIRST

    if not runs:
        raise UsageError("name a run folder, or the address of a live page")
    found = [_fetch(run) if run.lower().startswith(_SCHEMES) else Status.of(*read_run(Path(run))) for run in runs]
    if as_json:
        print(json.dumps([each.result for each in found] if runs[1:] else found[0].result, indent=2))
    elif runs[1:]:
        rows = [(*each.row, run) for each, run in zip(found, runs, strict=True)]
        print("\n".join(as_table([(*ROW_HEADER, "run"), *rows])))
    else:
        print(found[0].text)
    return min((each.exit_code for each in found), key=GRAVEST_FIRST.index)


def _fetch(url: str) -> "Status":
    from http.client import HTTPException
    from urllib.request import ProxyHandler, Request, build_opener

    from pairing.report.status import Status

    try:
        request = Request(f"{url.rstrip('/')}/status")
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with build_opener(ProxyHandler({})).open(request, timeout=10) as reply:
            return Status.model_validate_json(reply.read())
    except (OSError, HTTPException, ValueError) as error:
        why = getattr(error, "reason", "it is not a Pairing coordinator")
        raise UsageError(f"no status from {url} ({why}); if the run has ended, name its folder") from error


def serve(run_dir: Path, /, *, page: PageFlags = PAGE, token_file: Path | None = None) -> int:
    """Serve the live page and the metrics of a run that has no coordinator, such as a guarded job, until Ctrl-C.

    Args:
        run_dir: The folder of a running or finished run.
        token_file: A file that holds the token, in place of the PAIRING_TOKEN variable.
    """
    import asyncio

    from pairing.cli.terminal import configure_logs
    from pairing.pair.coordinator.publishing import publish_folder, stop_signals
    from pairing.store.folder import RunFolder

    configure_logs()
    with stop_signals() as signals:
        asyncio.run(publish_folder(RunFolder(run_dir), page, Security(token_file=token_file).token(), signals))
    return 0


def report(
    run_dir: Path, /, *, bundle: bool = False, with_inputs: bool = False, csv: bool = False, ocp: bool = False
) -> int:
    """Write a run's page as one self-contained file, report.html in its folder. A run that ends does so itself.

    Args:
        run_dir: The folder of a finished, running or killed run, or of a finished campaign.
        bundle: Also pack what a vendor needs to take the hardware back, as bundle.zip. In a sweep, for each pairing.
        with_inputs: Make the bundle, with real values too: samples and a reproducer's inputs. They may be data.
        csv: Also export every series, under csv/.
        ocp: Also write the result in the Open Compute Project's test output format, as ocp.jsonl.
    """
    from pairing.experiments.report import report_on_campaign
    from pairing.experiments.tables import CAMPAIGN_FILE
    from pairing.report.bundle import write_bundle
    from pairing.report.exports import write_csv
    from pairing.report.ocp import ocp_output
    from pairing.report.outputs import write_report
    from pairing.report.run_view import view_for
    from pairing.report.sharing import FOR_OTHERS, without_commands
    from pairing.report.status import read_run
    from pairing.store.folder import REPORT_FILE, RunFolder

    if (run_dir / CAMPAIGN_FILE).is_file():
        if bundle or with_inputs or ocp:
            raise UsageError(
                f"{run_dir} holds a campaign, which tests no hardware and has only a report and CSV tables"
            )
        report_on_campaign(run_dir)
        print(run_dir / REPORT_FILE)
        return 0
    folder, (state, liveness) = RunFolder(run_dir), read_run(run_dir, without_commands)
    with file_errors(str(run_dir)):
        write_report(state, liveness, folder)
        print(run_dir / REPORT_FILE)
        if (bundle or with_inputs) and view_for(state).has_bundle:
            print(write_bundle(folder, with_inputs=with_inputs))
        if csv:
            print(write_csv(folder, state))
        if ocp:
            folder.write("ocp.jsonl", ocp_output(read_run(run_dir, *FOR_OTHERS)[0]).encode())
            print(run_dir / "ocp.jsonl")
    for inner in filter(Path.is_dir, map(run_dir.joinpath, view_for(state).inner_runs())):
        report(inner, bundle=bundle, with_inputs=with_inputs)
    return 0


def history(*folders: Path, as_json: JsonFlag = False, csv: bool = False, note: tuple[str, str] | None = None) -> int:
    """List each device's record, from the run folders under these paths. A later match never clears a conviction.

    Args:
        folders: Run folders, or folders that hold them at any depth.
        as_json: Print one object, with `devices`, `damaged` and `drills`.
        csv: Print a row for each device in each run.
        note: DEVICE TEXT: add a note to that device's record, such as "card replaced". It clears nothing.
    """
    from pairing.fleet import history_views
    from pairing.fleet.device_records import read_history, record_named
    from pairing.fleet.notes import add_note

    if not folders or (as_json and csv):
        raise UsageError("give --json or --csv, not both" if folders else "name a folder that holds run folders")
    if note:
        device = record_named(read_history(folders, lambda _: None)[0], note[0])
        add_note(next(filter(Path.is_dir, folders)), device.name, note[1])
    damaged: list[str] = []
    records, num_drills = read_history(folders, damaged.append)
    for problem in damaged:
        print(f"pairing: left out: {printable(problem)}", file=sys.stderr)
    if as_json:
        devices = list(map(history_views.as_json, records))
        print(json.dumps({"devices": devices, "damaged": damaged, "drills": num_drills}, indent=2))
    elif csv:
        history_views.write_csv(records, sys.stdout)
    else:
        print("\n".join(history_views.as_lines(records)) if records else "No run there has tested a device.")
        if num_drills:
            print(f"\nDrills with injected faults do not count: {num_drills:,} left out.")
    return 0
