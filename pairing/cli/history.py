"""`pairing history`"""

import json
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from pairing.errors import UsageError
from pairing.text import printable


def history(*folders: Path, as_json: Annotated[bool, Parameter(name="--json")] = False, csv: bool = False) -> int:
    """List each device's record, from the run folders under these paths. A later match never clears a conviction.

    Args:
        folders: Run folders, or folders that hold them at any depth.
        as_json: Print one object, with `devices`, `damaged` and `drills`.
        csv: Print a row for each device in each run.
    """
    from pairing.fleet import history_views
    from pairing.fleet.device_records import read_history

    if not folders or (as_json and csv):
        raise UsageError("give --json or --csv, not both" if folders else "name a folder that holds run folders")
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
