"""The callbacks, each beside the same training with no callback and no fault."""

import json
import math
from itertools import count

import pytest
import torch

from tests.support.guarded import ADDMM, MM, WIDTH, Net, weights_of
from tests.support.kernels import Defect, planted

pytestmark = pytest.mark.slow
ROWS = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(0))


def striking_once(op, error, nth):
    calls = count()
    return planted(Defect(op, error=error), is_here=lambda: next(calls) == nth)


def poisoned(row):
    return ROWS.index_fill(0, torch.tensor(row), math.nan)


def outcomes(callback):
    return {(each.step, each.outcome) for each in callback.alarms}


def with_the_trainer(tmp_path, rows=ROWS, *, is_guarded=True, resume=None):
    from transformers import Trainer, TrainingArguments

    from pairing.guarded.transformers import GuardCallback

    class Regression(Net):
        def forward(self, inputs):
            return {"loss": (super().forward(inputs) - inputs[:, :4]).square().mean()}

    torch.manual_seed(0)
    batches = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
    }
    output = {"save_steps": 5, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    options = TrainingArguments(tmp_path / "saved", max_steps=8, use_cpu=True, **batches, **output)
    trainer = Trainer(Regression(), options, train_dataset=[{"inputs": each} for each in rows])
    callback = GuardCallback(trainer)
    if is_guarded:
        trainer.add_callback(callback)
    trainer.train(resume)
    return weights_of(trainer.model), callback, [each["loss"] for each in trainer.state.log_history if "loss" in each]


def test_the_trainer_recovers_from_a_fault_skips_a_poisoned_batch_and_resumes(tmp_path):
    healthy, _, losses = with_the_trainer(tmp_path, is_guarded=False)
    with striking_once(ADDMM, "nan", 5 * 10 + 1):
        weights, callback, logged = with_the_trainer(tmp_path)
    assert (weights, outcomes(callback), logged) == (healthy, {(6, "corruption")}, pytest.approx(losses))

    spiking = ROWS.index_fill(0, torch.tensor(45), 1e3)
    weights, callback, _ = with_the_trainer(tmp_path, spiking)
    assert (outcomes(callback), callback.alarms[0].micro_batch) == ({(6, "skipped")}, 1)
    resumed, again, _ = with_the_trainer(tmp_path, spiking, resume=tmp_path / "saved/checkpoint-5")
    assert (resumed, again.alarms) == (weights, callback.alarms)
    assert json.loads((again.folder / "result.json").read_text())["steps"] == 8


def with_lightning(tmp_path, rows=ROWS, *, is_guarded=True, resume=None, **options):
    import lightning

    from pairing.guarded.lightning import GuardCallback

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, inputs, batch_idx):
            self.log("loss", loss := (self.net(inputs).float() - inputs[:, :4]).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    torch.manual_seed(0)
    model, callback = Regression(), GuardCallback()
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    options = {"max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5} | quiet | options
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback] if is_guarded else [], **options)
    trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=4), ckpt_path=resume)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    return weights_of(model), callback


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_scaler", [False, True])
def test_lightning_recovers_from_a_fault_skips_a_poisoned_batch_and_resumes(tmp_path, has_scaler):
    from lightning.pytorch.plugins import MixedPrecision

    def train(*arguments, **options):
        plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**12))] if has_scaler else []
        return with_lightning(tmp_path, *arguments, plugins=plugins, **options)

    with striking_once(MM, "nan", 5 * 20 + 3):
        weights, callback = train()
    assert (weights, outcomes(callback)) == (train(is_guarded=False)[0], {(6, "corruption")})
    _, callback = train(poisoned(45))
    assert (outcomes(callback), callback.alarms[0].not_finite) == ({(6, "skipped")}, "the output of net.layers.0.norm")
    _, again = train(poisoned(45), resume=tmp_path / "last.ckpt", max_epochs=2)
    assert outcomes(again) == {(6, "skipped"), (14, "skipped")}
