"""A stock `transformers` Trainer and a stock Lightning one, with their usual logs and checkpoints."""

import lightning
import torch
import transformers

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
rows = [{"input_ids": [n, 2, 3, 4], "labels": [n, 2, 3, 4]} for n in range(8)]
arguments = transformers.TrainingArguments(
    "out", max_steps=2, save_steps=1, save_total_limit=1, logging_steps=1, use_cpu=True
)
trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows)
trainer.save_metrics("train", trainer.train().metrics)
trainer.save_model()


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 2)

    def training_step(self, batch, _):
        self.log("loss", loss := self.net(batch).sum())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.Trainer(max_epochs=2, accelerator="cpu", log_every_n_steps=1).fit(
    Lit(), torch.utils.data.DataLoader(torch.ones(2, 2))
)
