"""A tester's process: attribution changes threads, affinity and torch's flags, so it cannot run inside the job."""

import json
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from pairing.attribution.requests import Capture, HasNans, Parcel, RawCall
from pairing.attribution.tester import Logged, OperatorTester, case_without_nans, judge_alone
from pairing.operators.bound import BoundOperator
from pairing.operators.repro import decode
from pairing.probe.tensors import memory_of


def _open(raw: RawCall, device: torch.device) -> Parcel:
    tensors, rest = [], memoryview(raw.tensors)
    for dtype, shape in raw.layouts:
        tensors.append(tensor := torch.empty(shape, dtype=decode({"torch": dtype}, (), device)))
        memory_of(tensor)[:], rest = rest[: tensor.nbytes], rest[tensor.nbytes :]
    num_inputs = len(raw.description["inputs"])
    call = BoundOperator.here(raw.description, tensors[:num_inputs], device)
    has_nans = any(each.isnan().any() for each in call.values)
    if raw.is_to_be_judged:
        return HasNans() if has_nans else judge_alone(call, tensors[num_inputs:])
    return case_without_nans(call)


def _no_job(_: Capture) -> Logged:
    raise ValueError("a tester in a process of its own has no job to compute again")


def serve(descriptor: int, device_name: str, cores: list[int], python: list[str]) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
    torch.set_num_threads(1)
    pipe, device = Connection(descriptor), torch.device(device_name)
    tester = OperatorTester(device, _no_job, python)
    with suppress(EOFError):
        while True:
            request = Parcel.unpack(pipe.recv_bytes(), pipe.recv_bytes())
            if device.type != "cpu":
                torch.get_device_module(device).set_device(device)
            for part in (_open(request, device) if isinstance(request, RawCall) else tester.answer(request)).pack():
                pipe.send_bytes(part)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
