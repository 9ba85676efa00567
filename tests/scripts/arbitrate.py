"""Arbitrates a saved operator case between two cores: `arbitrate.py FOLDER SUSPECT_CORE WITNESS_CORE`."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from pairing.attribution.arbitration import arbitrate
from pairing.attribution.attributions import OperatorFindings
from pairing.attribution.operator_tests import tests_against
from pairing.attribution.progress import Progress, TesterId
from pairing.attribution.requests import Parcel
from pairing.attribution.tester import OperatorTester
from pairing.probe.keys import Role

folder, cores = Path(sys.argv[1]), {Role.SUSPECT: int(sys.argv[2]), Role.REFERENCE: int(sys.argv[3])}
case = Parcel.unpack((folder / "call").read_bytes(), (folder / "inputs").read_bytes())
testers = {TesterId(role, 0): OperatorTester(torch.device("cpu"), capture=None) for role in Role}


def answer(device, request):
    os.sched_setaffinity(0, {cores[device.role]})
    return testers[device].answer(request)


progress = Progress(OperatorFindings(), lambda _: None, budget_seconds=20)
progress.start_the_clock()
steps, answers = arbitrate(progress, case, list(testers)), None
with suppress(StopIteration):
    while True:
        answers = {device: answer(device, request) for device, request in steps.send(answers).items()}

against = {cores[role]: sorted(dict(tests_against(progress.found, role))) for role in Role}
print(json.dumps({"against": against, "modules": list(sys.modules)}))
