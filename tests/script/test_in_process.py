"""Watching, tried on functions in this process."""

import copy
import os
import pickle
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pairing.api import check


def is_second_run():
    return os.environ.get("PAIRING_RUN") == "2"


@dataclass
class Outputs:
    scores: torch.Tensor
    extras: dict


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8, sparse=True)
        self.shared, self.tied = nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.shared.weight
        self.body = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout())
        self.phase = nn.Parameter(torch.randn(8, dtype=torch.cfloat))
        self.same = nn.Identity()

    def forward(self, *, tokens):
        x = self.shared(self.shared(self.table(tokens)).mul_(2))
        x = self.body(x + self.tied(x) + self.same(x.t()).t())
        wave = self.same((x * self.phase).conj())
        odd = [self.same(x[:0]), (x.argmax(1), x > 0), None, "text", self.same(x[:1].expand(3, 8)), x.to_sparse_csr()]
        return Outputs(x.exp() + wave.abs(), {"odd": odd, "bias": self.same(self.shared.bias)})


def train_awkward():
    torch.manual_seed(0)
    model = Awkward()
    model(tokens=torch.arange(4))
    dense = [each for each in model.parameters() if each is not model.table.weight]
    optimizers = torch.optim.Adam(dense), torch.optim.SparseAdam(model.table.parameters())
    for _ in range(3):
        for _ in range(2):
            with torch.autocast("cpu", enabled=False):
                model(tokens=torch.randint(10, (6,))).scores.mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    pickle.dumps(copy.deepcopy(model))
    return model.state_dict(), torch.get_rng_state()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_watching_changes_no_bit_and_breaks_no_program():
    call, watched = nn.Module.__call__, []
    checked = check(lambda: watched.append(train_awkward()))
    assert checked and checked.result["steps"] == 6 and nn.Module.__call__ is call
    torch.testing.assert_close(watched[0], train_awkward(), rtol=0, atol=0)
    assert checked.result["covered"]["phases"] == [
        "init",
        "input",
        "forward",
        "backward",
        "gradient",
        "reduced",
        "update",
    ]


class Wrapper(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def loop(middle, steps=3, width=4, autocast=False):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), middle(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps() if callable(steps) else steps):
            with torch.autocast("cpu", enabled=autocast):
                loss = model(torch.randn(width() if callable(width) else width, 4)).sum()
            loss.backward()
            optimizer.step()

    return train


def place(checked):
    return [checked.result["first_divergence"][name] for name in ("step", "phase", "site")]


def test_a_forward_difference_is_traced_to_its_operator_and_line_past_unrelated_randomness():
    def noisy(x):
        torch.rand(3, generator=torch.Generator().manual_seed(int(is_second_run())))
        return (x * (1.5 if is_second_run() else 1.0)).tanh()

    checked = check(loop(lambda: Wrapper(noisy)))
    first = checked.result["first_divergence"]
    assert place(checked) == [1, "forward", "1"] and first["inputs_equal"] and first["op"] == "aten.mul.Tensor"
    assert first["source"].endswith(f"test_in_process.py:{noisy.__code__.co_firstlineno + 2}")
    assert first["difference"]["elements"] == 16


def test_a_backward_difference_names_the_forward_line():
    class Skewed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * (1 + is_second_run()))

    def skew(x):
        return Skewed.apply(x.sin())

    checked = check(loop(lambda: Wrapper(skew)))
    assert (
        place(checked) == [1, "backward", "0"] and "test_in_process.py" in checked.result["first_divergence"]["source"]
    )


def test_runs_of_another_length_or_shape_diverge_where_they_part():
    assert place(check(loop(nn.ReLU, steps=lambda: 3 - is_second_run()))) == [3, "input", "Sequential"]
    assert place(check(loop(nn.ReLU, steps=lambda: 3 + is_second_run()))) == [4, "input", "Sequential"]
    assert place(check(loop(nn.ReLU, width=lambda: 3 + is_second_run()))) == [1, "input", "Sequential"]


def test_steps_stops_early_and_later_runs_count():
    assert check(loop(nn.ReLU, steps=10**9, autocast=True), steps=2).result["steps"] == 2
    third_differs = loop(lambda: Wrapper(lambda x: x + (os.environ["PAIRING_RUN"] == "3")))
    assert check(third_differs) and not check(third_differs, runs=4, diagnose=False)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("preserve", [False, True])
def test_a_block_that_is_recomputed_differently_is_caught_though_the_runs_agree(reentrant, preserve):
    class Block(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant, preserve_rng_state=preserve)

    checked = check(loop(lambda: Block(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())))
    assert (checked.result["cause"] or {}).get("kind") == (None if preserve else "recomputation")
    assert checked.verdict == ("match" if preserve else "diverged")


def test_inference_and_plain_tensors_are_compared_and_nothing_is_inconclusive():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    assert check(torch.inference_mode()(lambda: model(torch.ones(1, 3, 8))))
    assert not check(lambda: torch.rand(3), diagnose=False)
    assert check(lambda: None).verdict == "inconclusive"


def test_a_buffer_that_training_never_reads_is_compared_and_a_failed_step_blinds_nothing():
    def train():
        model = nn.BatchNorm1d(2)
        optimizer = torch.optim.SGD(model.parameters())
        with torch.no_grad():
            model(model.weight.expand(2, 2)[:].clamp(0, 1)), nn.Identity()(model.bias[:1].clamp_(0, 1))
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        model.running_mean += is_second_run()
        model(torch.eye(2)).sum().backward()
        optimizer.step()

    assert place(check(train, diagnose=False)) == [1, "update", "running_mean"]


def test_two_models_of_one_kind_get_different_names():
    def train():
        torch.manual_seed(0)
        one, other = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
        other[0].bias.data += is_second_run()
        other(one(torch.ones(2)))

    assert place(check(train, diagnose=False)) == [1, "init", "Sequential#2.0.bias"]


def test_compiled_code_is_compared_from_outside_in_the_same_graphs():
    graphs = []

    def train():
        torch._dynamo.reset()
        graphs.append([])
        compiled = torch.compile(loop_body, backend=lambda graph, _: (graphs[-1].append(graph.code), graph)[1])
        torch.manual_seed(0)
        nn.Sequential(nn.Linear(4, 4), Wrapper(compiled))(torch.ones(4)).sum().backward()

    def loop_body(x, inner=nn.Sequential(nn.Tanh(), Wrapper(lambda x: x * x.sum().item()), nn.Tanh())):  # noqa: B008
        return inner(x)

    with warnings.catch_warnings(action="ignore"):
        train()
        checked = check(train)
    assert checked and graphs[0] == graphs[1] != [] and "torch.compile" in checked.summary


def test_the_hugging_face_trainer_and_lightning_are_watched_step_by_step(tmp_path, llama_folder):
    import lightning
    import transformers

    def with_trainer():
        model = transformers.AutoModelForCausalLM.from_pretrained(llama_folder[True])
        rows = [{"input_ids": [n, 2, 3, 4], "labels": [n, 2, 3, 4]} for n in range(8)]
        options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, max_steps=3, use_cpu=True, **options
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train()

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(2, 2), Wrapper(lambda x: x + (is_second_run() and self.global_step == 2))
            )

        def training_step(self, batch, _):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def with_lightning():
        torch.manual_seed(0)
        lightning.Trainer(max_steps=4, barebones=True, accelerator="cpu").fit(
            Lit(), torch.utils.data.DataLoader(torch.ones(4, 2))
        )

    with warnings.catch_warnings(action="ignore"):
        checked = check(with_trainer)
        assert checked and checked.result["steps"] == 3
        assert place(check(with_lightning, diagnose=False)) == [3, "forward", "net.1"]


def test_the_fixture_fails_with_the_first_divergence_and_loads_nothing_until_used(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_nothing_is_loaded():
            assert "pairing.pytest_plugin" in sys.modules and not {"torch", "pydantic"} & sys.modules.keys()

        def test_unseeded(assert_deterministic):
            import torch
            assert_deterministic(lambda: torch.nn.Linear(2, 2)(torch.ones(2)))
        """
    )
    outcome = pytester.runpytest_subprocess()
    outcome.assert_outcomes(passed=1, failed=1)
    outcome.stdout.fnmatch_lines(["*step 0, rank 0, init weight*"])
