import pytest

from pairing.cli.main import dispatch
from pairing.script.launch.runner import CommandRunner
from tests.support.commands import Cluster, Run
from tests.support.memory import run_in_memory
from tests.support.preloaded import Preloaded


@pytest.fixture
def cluster(tmp_path):
    started = Cluster(tmp_path)
    yield started
    started.close()
    for name, process in started.processes.items():  # pytest shows this under a test that failed.
        print(f"{name} ended with {process.returncode}:", (tmp_path / f"{name}.err").read_text()[-2000:], sep="\n")


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    """A random Llama with grouped queries, saved by transformers. Neither 2 nor 4 divides its vocabulary."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    def make(tied):
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=259,
            hidden_size=48,
            intermediate_size=100,
            num_hidden_layers=2,
            num_attention_heads=8,
            num_key_value_heads=4,
            tie_word_embeddings=tied,
            rope_theta=5000.0,
            initializer_range=0.1,
        )
        folder = tmp_path_factory.mktemp("llama")
        LlamaForCausalLM(config).save_pretrained(folder)
        return str(folder)

    return {tied: make(tied) for tied in (False, True)}


@pytest.fixture(scope="session")
def preloaded():
    yield (servers := Preloaded())
    servers.close()


@pytest.fixture
def command_here(preloaded, tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in `tmp_path`.

    A script's launches are preloaded, and a job runs in memory.
    """
    monkeypatch.setattr(CommandRunner, "run", lambda *arguments: preloaded.run(*arguments))
    for module in ("pair.local", "fleet.selftest", "check.traces"):
        monkeypatch.setattr(f"pairing.{module}.run_locally", run_in_memory)
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments, out="run"):
        code = dispatch([command, "--out", str(tmp_path / out), *map(str, arguments)])
        return Run(code, *capsys.readouterr(), tmp_path / out)

    return run
