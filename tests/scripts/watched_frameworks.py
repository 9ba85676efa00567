"""`watched_frameworks.py STEPS trainer|lightning|pipeline`. It prints a digest of its weights."""

import hashlib
import sys

import torch
from torch import nn

steps, kind = int(sys.argv[1]), sys.argv[2]
torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))

if kind == "trainer":
    import transformers

    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **shape))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (64, 12)).tolist()]
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    ways = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments("out", max_steps=steps, **quiet, **ways), train_dataset=rows
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
elif kind == "lightning":
    import lightning

    class Lit(lightning.LightningModule):
        def training_step(self, batch, _):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)

    (lit := Lit()).net = model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    loader = torch.utils.data.DataLoader(torch.randn(512, 16), 8, shuffle=True, num_workers=1)
    lightning.Trainer(max_steps=steps, accelerator="cpu", gradient_clip_val=1, **quiet).fit(lit, loader)
else:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.distributed.init_process_group("gloo")
    stage = PipelineStage(model, rank := torch.distributed.get_rank(), 2, torch.device("cpu"))
    schedule, optimizer = Schedule1F1B(stage, 2, nn.functional.mse_loss), torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        schedule.step(target=torch.randn(8, 16)) if rank else schedule.step(torch.randn(8, 16))
        optimizer.step()
    torch.distributed.destroy_process_group()

print(hashlib.sha1(b"".join(each.detach().numpy().tobytes() for each in model.parameters())).hexdigest() + "\n", end="")
