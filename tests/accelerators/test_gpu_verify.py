"""A script's operators are run alone on its GPU, and on the host's others."""

import sys

import pytest

from tests.support.commands import pairing
from tests.support.devices import GPU, needs_standin

SCRIPT = f"""import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.SiLU()).to("{GPU}")
model(torch.randn(8, 16).to("{GPU}")).sum().backward()
"""


@needs_standin
@pytest.mark.extended
def test_a_verify_convicts_the_one_gpu_that_errs(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = "--trace", tmp_path / "t", "--", sys.executable, tmp_path / "train.py"
    pairing("record", *command, out=tmp_path / "recorded")
    run = pairing("verify", *command, out=tmp_path / "run", env={"STANDIN_DEFECT": "aten.silu.out 0"})
    assert (run.code, run.result["attribution"]["op"]) == (11, "aten.silu.default"), run.stdout
    assert run.result["culprit"]["device"].endswith("-0") and run.result["reproducer"]
