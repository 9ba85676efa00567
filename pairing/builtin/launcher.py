"""The one rank launcher: a process that has imported torch and loaded the job forks its ranks, and waits for them.

It must start neither gRPC nor CUDA, as neither survives a fork.
"""

import gc
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousConnectionError, RendezvousParameters
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import create_backend
from torch.multiprocessing.spawn import start_processes

from pairing.builtin.devices import choose_device_kind, open_device
from pairing.builtin.inputs import JobInputs, load_inputs
from pairing.builtin.mesh import Mesh, join_process_group
from pairing.config.job import Job
from pairing.config.network import Address, Rendezvous
from pairing.errors import Failure, UsageError
from pairing.files import atomic_write
from pairing.process import describe_exit
from pairing.record import Record

RankMain = Callable[[JobInputs, Mesh, torch.device], object]


class RankFailure(Record):
    failure: Failure
    detail: str
    rank: int | None = None


@dataclass(frozen=True)
class Launcher:
    job: Job
    scratch: Path
    rendezvous: Rendezvous = field(default_factory=Rendezvous)
    side: str = ""
    timeout_seconds: float = 600

    def run(self, main: RankMain, local_ranks: range) -> RankFailure | None:
        """Returns when all ranks have ended, or one has failed. The caller then ends those that are left."""
        try:
            kind, inputs = choose_device_kind(self.job, len(local_ranks)), load_inputs(self.job)
        except UsageError as error:
            return RankFailure(failure=Failure.USAGE, detail=str(error))
        gc.freeze()  # So that the ranks' collections do not copy the memory that they share.
        gc.enable()
        arguments = main, local_ranks, inputs, kind
        ranks = start_processes(self._run_rank, arguments, len(local_ranks), join=False, start_method="fork").processes
        threading.Thread(target=_exit_with_the_parent, daemon=True).start()
        while {rank.exitcode for rank in ranks} - {0} == {None}:
            wait([rank.sentinel for rank in ranks if rank.exitcode is None], timeout=1)
        codes = {number: rank.exitcode for number, rank in zip(local_ranks, ranks, strict=True) if rank.exitcode}
        # When one rank goes, the others fail in their next collective. Name the one that went first.
        for number, code in codes.items():
            if code < 0:
                return RankFailure(failure=Failure.KILLED, rank=number, detail=describe_exit(code))
        if failures := sorted(self.scratch.glob("*.failure")):
            return RankFailure.model_validate_json(failures[0].read_bytes())
        return RankFailure(failure=Failure.LOST, rank=min(codes), detail="lost its link") if codes else None

    def _run_rank(self, local_rank: int, main: RankMain, local_ranks: range, inputs: JobInputs, kind: str) -> None:
        job, rank = self.job, local_ranks[local_rank]
        try:
            torch.set_num_threads(job.threads)
            device, backend = open_device(kind, local_rank, len(local_ranks))
            join_process_group(backend, self._store(rank), rank, job.num_ranks)
            main(inputs, Mesh.of_process_group(job.tp, job.dp), device)
        except Exception as error:
            # A full disk or a bad link says nothing about the training code.
            failure = Failure.LOST if isinstance(error, OSError) else Failure.WORKLOAD
            detail = f"raised {type(error).__name__}: {str(error).partition(os.linesep)[0][:500]}"
            if isinstance(error, UsageError):
                failure, detail = Failure.USAGE, str(error)
            elif not _is_broken_link(error):
                traceback.print_exc()
            # The launcher reads as soon as any rank has ended.
            with atomic_write(self.scratch / f"{time.monotonic_ns():020}-{rank}.failure") as partial:
                partial.write_text(RankFailure(failure=failure, rank=rank, detail=detail).model_dump_json())
            os._exit(1)

    def _store(self, rank: int) -> dist.Store:
        options, size = self.rendezvous, self.job.num_ranks
        if not (endpoint := options.endpoint()):
            return dist.FileStore(str(self.scratch / "rendezvous"), size)
        if options.rdzv_backend == "static" and options.node_rank is not None:
            timeout = timedelta(seconds=self.timeout_seconds)
            store, _, _ = next(dist.rendezvous(f"tcp://{endpoint}", rank, size, timeout=timeout))
        else:
            store = _c10d_store(endpoint, options, math.ceil(self.timeout_seconds))
        return dist.PrefixStore(f"{options.rdzv_id}/{self.side}", store)


def _is_broken_link(error: Exception) -> bool:
    """When a peer has gone, gloo raises a plain RuntimeError that names a source file of its transport."""
    return isinstance(error, ConnectionError) or "gloo/transport/" in str(error)


def _c10d_store(endpoint: Address, options: Rendezvous, timeout_seconds: int) -> dist.Store:
    """Left to itself, torch would host the store only at an address that this machine's own name resolves to."""

    def connect(is_host: bool) -> dist.Store:
        job = "c10d", str(endpoint), options.rdzv_id, options.nnodes, options.nnodes
        return create_backend(RendezvousParameters(*job, is_host=is_host, read_timeout=timeout_seconds))[1]

    with suppress(OSError, RendezvousConnectionError):  # The address is another host's, or another rank was first.
        family, *_, address = socket.getaddrinfo(endpoint.host, endpoint.port)[0]
        socket.create_server(address, family=family).close()
        return connect(is_host=True)
    return connect(is_host=False)


def _exit_with_the_parent() -> None:
    sys.stdin.read()  # The parent never writes, and its end of the pipe closes however it dies.
    os.killpg(0, signal.SIGKILL)
