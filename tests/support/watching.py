"""The jobs that `pairing watch` is tried on, and two nodes that share a watch."""

import sys
from dataclasses import replace

from tests.support.commands import free_address, wait_until
from tests.support.programs import SCRIPTS

LIFTED = ("--budget", "100%")
FOR_EVER = 10**8
_FRAMEWORKS = {"trainer", "lightning", "pipeline"}
_ON_TWO_RANKS = {"ddp", "fsdp", "tensor-parallel", "pipeline", "bypass", "apart"}
HEALTHY_JOBS = (
    "dropout",
    "ddp checkpoint",
    "fsdp",
    "tensor-parallel",
    "pipeline",
    "experts unfused",
    "autocast bfloat16 reentrant",
    "autocast float16",
    "bfloat16 conv checkpoint",
    "float16",
    "conv data",
    "compile",
    "by-hand",
    "trainer",
    "lightning",
    "ddp crash-once",
    "unseeded dropout",
    "race",
    "apart",
)


def job(steps, kinds=""):
    script = SCRIPTS / ("watched_frameworks.py" if _FRAMEWORKS & {*kinds.split()} else "watched.py")
    launcher = ()
    if _ON_TWO_RANKS & {*kinds.split()}:
        launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "--max-restarts", "1"
    return sys.executable, *launcher, str(script), str(steps), *kinds.split()


def start_two_nodes(cluster, flags, command, good=None, bad=None):
    """One DDP job, with a rank on each."""
    store, _, port = free_address().rpartition(":")
    for rank, (host, variables) in enumerate({"good": good, "bad": bad}.items()):
        (home := cluster.folder / host).mkdir()
        ranks = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": store, "MASTER_PORT": port}
        variables = ranks | {"PAIRING_STATE_DIR": str(home), "GLOO_SOCKET_IFNAME": "lo"} | (variables or {})
        line = "--coordinator", cluster.address, "--host", host, "--out", cluster.out, *flags, "--", *command
        cluster.start(host, "watch", *line, env=variables, cwd=home)
        wait_until(cluster.out.exists)


def watch_two_nodes(cluster, flags, command, good=None, bad=None):
    """Returns the run with both nodes' output, their exit codes, and their marks."""
    start_two_nodes(cluster, flags, command, good, bad)
    runs = [cluster.finish(host) for host in ("good", "bad")]
    run = replace(runs[0], stderr="".join(each.stderr for each in runs))
    return run, [each.code for each in runs], [path.parent.name for path in cluster.folder.glob("*/faulty")]
