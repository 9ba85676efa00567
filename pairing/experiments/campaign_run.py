"""Runs a campaign's ranks, or those that are still to run."""

import time
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from pairing.builtin.job_workload import check_options
from pairing.builtin.model_files import load_architecture
from pairing.builtin.preflight import check_job
from pairing.config.comparison import updated
from pairing.errors import USAGE_EXIT_CODE, UsageError, file_errors
from pairing.experiments.plan import Campaign
from pairing.experiments.tables import CAMPAIGN_FILE, ROWS_FILE, CampaignTables, read_rows
from pairing.process import Child, launcher_command, rank_environment
from pairing.store.folder import check_unused
from pairing.store.kinds import RunKind


def prepare(campaign: Campaign, folder: Path) -> None:
    """A folder that holds this same campaign is resumed. Any other must be new."""
    job = campaign.job
    if job.model == "auto" or not job.dp or job.guard or job.inject or job.steps or job.duration:
        raise UsageError("a campaign sets its own guards, faults and steps, and needs a fixed model and dp")
    specs = [trial.spec for trial in campaign.trials(load_architecture(job.model).num_layers)]
    check_options(updated(job, guard=campaign.guards), RunKind.TRAIN)
    check_job(updated(job, inject=specs, steps=max(campaign.fault_steps)))
    plan, rows = folder / CAMPAIGN_FILE, folder / ROWS_FILE
    with file_errors(f"--out {folder}"):
        if not _holds(plan, campaign):
            check_unused(folder)
            folder.mkdir(parents=True, exist_ok=True)
            plan.write_text(campaign.model_dump_json(indent=2))
        with rows.open("a+b") as file:
            file.truncate(rows.read_bytes().rfind(b"\n") + 1)


def _holds(plan: Path, campaign: Campaign) -> bool:
    try:
        return Campaign.model_validate_json(plan.read_bytes()).model_dump() == campaign.model_dump()
    except (OSError, ValidationError):
        return False


def run_campaign(campaign: Campaign, folder: Path, show: Callable[[int, int], object]) -> CampaignTables:
    """`show` is told how many rows are done, and of how many."""
    log_file = folder / "ranks.log"
    command = launcher_command("pairing.experiments.ranks", folder)
    with log_file.open("ab") as log, Child(command, rank_environment(campaign.job.threads), log) as ranks:
        while (code := ranks.poll()) is None:
            show((folder / ROWS_FILE).read_bytes().count(b"\n"), campaign.num_rows)
            time.sleep(0.5)
    if code == USAGE_EXIT_CODE:
        raise UsageError(ranks.tail.splitlines()[-1])
    if code:
        raise ChildProcessError(f"the ranks stopped early; read {log_file}, and run the same command to resume")
    return CampaignTables(campaign, read_rows(folder))
