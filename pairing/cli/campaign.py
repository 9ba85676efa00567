"""`pairing campaign`"""

import json
import sys
from pathlib import Path
from typing import Literal

from pairing.cli.flags import JsonFlag
from pairing.config.comparison import updated


def campaign(
    plan: str = "standard",
    /,
    *,
    data: Path | None = None,
    device: Literal["auto", "cpu", "cuda"] | None = None,
    out: Path | None = None,
    as_json: JsonFlag = False,
) -> int:
    """Plant many seeded faults, and measure every detector against the fault-free run.

    Args:
        plan: A TOML file, or the preset standard or quick.
        data: The text to train on, if not the plan's.
        device: The device to train on, if not the plan's.
        out: A folder for the tables and the report. One that holds this same campaign is resumed.
        as_json: Print the tables as one JSON object.
    """
    from pairing.cli import terminal
    from pairing.experiments.campaign_run import prepare, run_campaign
    from pairing.experiments.plan import read_campaign
    from pairing.experiments.report import answer_of, as_cells, detector_table, write_report
    from pairing.report.facts import as_table
    from pairing.store.folder import fresh_path
    from pairing.verdict.judgement import EXIT_CODES, Verdict

    terminal.configure_logs()
    chosen, folder = read_campaign(plan), out or fresh_path()
    job = updated(chosen.job, data=data or chosen.job.data, device=device or chosen.job.device)
    chosen = chosen.model_copy(update={"job": job})
    prepare(chosen, folder)
    terminal.log.info("running; if it is stopped, give the same --out to resume", out=str(folder))
    try:
        with terminal.Bar() as bar:
            task = bar.add_task("trials", total=None)
            tables = run_campaign(chosen, folder, lambda done, total: bar.update(task, completed=done, total=total))
    except ChildProcessError as error:
        print(f"INCONCLUSIVE: {error}", file=sys.stderr)
        return EXIT_CODES[Verdict.INCONCLUSIVE]
    write_report(folder, tables)
    shown = {"totals": [tables.totals()], "detectors": tables.detectors(), "stability": tables.stability()}
    if as_json:
        # JSON has no infinity. As in a run's result, it becomes the largest float.
        plain = json.loads(json.dumps({"injected": True} | shown), parse_constant=lambda _: sys.float_info.max)
        print(json.dumps(plain, indent=2))
    else:
        (best, merits, aside), detectors = answer_of(tables), detector_table(tables)
        print(f"Best detector: {best}; {merits}. {aside}".rstrip(), end="\n\n")
        rows = [list(map(str, row)) for row in detectors.rows]
        print(*as_table([detectors.header, *rows]), detectors.caption, sep="\n")
        for name in ("totals", "stability"):
            print("", *as_table(as_cells(shown[name])), sep="\n")
        print(f"\nEvery fault was injected. Report: {folder / 'report.html'}")
    return 0
