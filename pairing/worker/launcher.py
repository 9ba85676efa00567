"""The process that imports torch and loads the job once, then forks a worker's ranks.

It starts neither gRPC nor CUDA, as neither survives a fork. The worker passes it a scratch folder that
holds the plan, and reads the outcome from there.
"""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from pairing.config.preflight import check_save_models
from pairing.errors import UsageError
from pairing.probe.keys import Role
from pairing.process import describe_exit
from pairing.protocol import pairing_pb2 as pb
from pairing.store.events import Failure
from pairing.worker.exchange import DamagedTensor
from pairing.worker.plan import EXIT_FILE, PLAN_FILE, Plan
from pairing.worker.rank import run_rank
from pairing.workload.devices import choose_device_kind, open_device
from pairing.workload.inputs import JobInputs, load_inputs
from pairing.workload.mesh import join_process_group


def launch(plan: Plan, scratch: Path) -> pb.Exit:
    try:
        if plan.role is Role.REFERENCE:
            check_save_models(plan.job)
        mine = plan.rendezvous.local_ranks(plan.node, plan.job.num_ranks)
        device_kind = choose_device_kind(plan.job, len(mine))
        inputs = load_inputs(plan.job)
    except UsageError as error:
        return pb.Exit(failure=Failure.USAGE, detail=str(error))

    ranks = start_processes(
        _rank, (mine, plan, inputs, device_kind, scratch), len(mine), join=False, start_method="fork"
    ).processes
    threading.Thread(target=exit_with_the_parent, daemon=True).start()
    _store = _host_the_store(plan)  # It serves for as long as this name holds it.
    while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
        wait(running)
        if any(rank.exitcode for rank in ranks):
            break
    codes = {number: rank.exitcode for number, rank in zip(mine, ranks, strict=True) if rank.exitcode}
    # When one rank goes, the others fail in their next collective. Name the one that went first.
    for number, code in codes.items():
        if code < 0:
            return pb.Exit(failure=Failure.KILLED, rank=number, detail=describe_exit(code))
    if failures := sorted(scratch.glob("*.failure")):
        return pb.Exit.FromString(failures[0].read_bytes())
    return pb.Exit(failure=Failure.LOST, rank=min(codes), detail="lost its link") if codes else pb.Exit()


def _rank(local_rank: int, mine: range, plan: Plan, inputs: JobInputs, device_kind: str, scratch: Path) -> None:
    rank = mine[local_rank]
    try:
        torch.set_num_threads(plan.job.threads)
        device, backend = open_device(device_kind, local_rank, len(mine))
        join_process_group(backend, _store_of(plan, scratch), rank, plan.job.num_ranks)
        run_rank(plan, inputs, device)
    except Exception as error:
        if not isinstance(error, DamagedTensor | UsageError):
            traceback.print_exc()
        # A full disk or a bad link says nothing about the training code.
        failure = Failure.LOST if isinstance(error, DamagedTensor | OSError) else Failure.WORKLOAD
        detail = f"raised {type(error).__name__}: {str(error).partition(os.linesep)[0][:500]}"
        if isinstance(error, UsageError):
            failure, detail = Failure.USAGE, str(error)
        path = scratch / f"{time.monotonic_ns():020}.failure"
        path.write_bytes(pb.Exit(failure=failure, rank=rank, detail=detail).SerializeToString())
        os._exit(1)


def _host_the_store(plan: Plan) -> dist.Store | None:
    """Of the hosts of a side, the first that can bind the endpoint does."""
    if endpoint := plan.rendezvous.endpoint():
        with suppress(OSError, RuntimeError):
            family, *_, address = socket.getaddrinfo(endpoint.host, endpoint.port)[0]
            socket.create_server(address, family=family).close()
            return dist.TCPStore(endpoint.host, endpoint.port, is_master=True, wait_for_workers=False)
    return None


def _store_of(plan: Plan, scratch: Path) -> dist.Store:
    if endpoint := plan.rendezvous.endpoint():
        store = dist.TCPStore(endpoint.host, endpoint.port, timeout=timedelta(seconds=plan.timeouts.silent))
        return dist.PrefixStore(f"{plan.rendezvous.rdzv_id}/{plan.role}", store)
    return dist.FileStore(str(scratch / "rendezvous"), plan.job.num_ranks)


def exit_with_the_parent() -> None:
    sys.stdin.read()  # The parent never writes, and its end of the pipe closes however it dies.
    os.killpg(0, signal.SIGKILL)


def main(scratch: Path) -> None:
    outcome = launch(Plan.model_validate_json((scratch / PLAN_FILE).read_bytes()), scratch)
    (scratch / EXIT_FILE).write_bytes(outcome.SerializeToString())
    os._exit(0)  # The worker ends the ranks that are left; multiprocessing would wait for them.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
