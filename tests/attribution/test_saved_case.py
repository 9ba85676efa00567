"""Arbitration needs only an operator case and two devices."""

import json
import os
import subprocess
import sys

import pytest
import torch

from pairing.attribution.requests import OperatorCase
from pairing.operators.bound import to_safetensors
from tests.support.kernels import Defect
from tests.support.operators import calls_in, logged_block
from tests.support.programs import ROOT

CORES = sorted(os.sched_getaffinity(0))[:2]


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
@pytest.mark.parametrize(("broken", "rate", "test"), [(0, 0.1, "repetition"), (1, 1, "float64"), (None, 0, None)])
def test_a_saved_case_is_arbitrated_between_two_cores_in_a_process_of_its_own(tmp_path, broken, rate, test):
    x = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
    (call,) = calls_in(logged_block(lambda: x @ x)[0])
    case = OperatorCase(call=call.description, tensors=to_safetensors("input", call.values))
    for name, content in zip(("call", "inputs"), case.pack(), strict=True):
        (tmp_path / name).write_bytes(content)

    defect = Defect("aten.mm.default", rate, tie="core", core=CORES[broken or 0])
    command = [sys.executable, ROOT / "tests/scripts/arbitrate.py", tmp_path, *map(str, CORES)]
    found = json.loads(subprocess.check_output(command, env=os.environ | defect.environment()))

    for index, core in enumerate(CORES):
        against = found["against"][str(core)]
        assert test in against if index == broken else not against
    assert not [name for name in found["modules"] if name.startswith(("pairing.pair", "grpc"))]
