"""`pairing report`"""

from pathlib import Path

from pairing.job.errors import file_errors


def report(run_dir: Path, /, *, bundle: bool = False, csv: bool = False) -> int:
    """Write a run's page as one self-contained file, report.html in its folder.

    Parameters
    ----------
    run_dir
        The folder of a finished, running or killed run.
    bundle
        Also pack what a vendor needs to take the hardware back, as bundle.zip.
    csv
        Also export every series, under csv/.
    """
    from pairing.results.exports import write_bundle, write_csv
    from pairing.results.page import report_page
    from pairing.results.state import RunState
    from pairing.results.store import RunFolder
    from pairing.results.view import Pulse

    folder = RunFolder(run_dir)
    pulse, state = Pulse(folder.is_in_use()), RunState.of(folder.events())
    with file_errors(str(run_dir)):
        folder.write("report.html", report_page(state, pulse).encode())
        print(run_dir / "report.html")
        if bundle:
            print(write_bundle(folder, state, pulse))
        if csv:
            print(write_csv(folder))
    return 0
