import pytest

from tests.support.changes import Change
from tests.support.commands import pairing
from tests.support.devices import GPU, needs_gpu

pytestmark = [pytest.mark.slow, needs_gpu]


@pytest.mark.parametrize(("on_the_gpu", "bug"), [(0, ""), (1, ""), (1, "epsilon")])
def test_a_gpu_is_diffed_against_a_cpu(tmp_path, on_the_gpu, bug):
    commands = list(Change("llama", f"eager {bug}").commands())
    commands[on_the_gpu] = f"DEVICE={GPU} {commands[on_the_gpu]}"
    run = pairing("diff", "--steps", "1", *commands, out=tmp_path / "run")
    assert run.code == (10 if bug else 0), run.stdout
    assert not bug or run.first[2:] == ("forward", "model.layers.0.input_layernorm")
