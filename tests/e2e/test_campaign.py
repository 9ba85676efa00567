import csv
import json

from tests.support.commands import pairing, wait_until


def test_a_killed_campaign_resumes_and_counts_each_trial_once(cluster, tmp_path):
    plan, rows = tmp_path / "plan.toml", cluster.out / "rows.jsonl"
    plan.write_text(
        'faults = 5\nclean-steps = 12\nfault-steps = [3]\nhorizon = 2\nguards = ["qk-recompute", "shadow-replica"]\n'
        'sites = ["forward layers.N.attention.query", "backward layers.N.mlp"]\nbits = [22, 30]\nelements = [10]\n'
        "[job]\nseq-len = 8\nbatch-size = 1\n"
    )
    cluster.start("first", "campaign", plan, "--out", cluster.out)
    wait_until(lambda: rows.exists() and rows.read_text().count("\n") >= 2)
    cluster.everyone(), cluster.processes["first"].kill(), cluster.assert_all_end()
    kept = rows.read_text().splitlines()[:2]

    found = json.loads(pairing("campaign", plan, "--json", out=cluster.out).stdout)
    trials = list(csv.DictReader((cluster.out / "trials.csv").read_text().splitlines()))
    assert rows.read_text().splitlines()[:2] == kept and len(rows.read_text().splitlines()) == 4 * 6 + 1
    queries = sum("query" in trial["site"] for trial in trials if trial["arm"] == "unguarded")
    recalls = {row["detector"]: row["recall"] for row in found["detectors"]}
    assert recalls == {"lockstep": 1, "shadow-replica": 1, "qk-recompute": queries / 5} and 0 < queries < 5
    assert {trial["outcome"] for trial in trials if trial["arm"] == "shadow-replica"} == {"masked"}
    assert found["totals"][0]["found_at_the_first_changed_probe"] == found["totals"][0]["changed_a_probe"] == 5
    assert "Detectors" in (cluster.out / "report.html").read_text()
