import random

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from pairing.builtin.choices import Choices
from pairing.builtin.data import Text
from pairing.builtin.data_files import Question
from pairing.builtin.flow import Flow
from pairing.builtin.mesh import Mesh
from pairing.config.job import Job
from tests.support.programs import hub_model
from tests.support.training import NO_TAP, train_job, trainer_for

FLOW = Flow(Mesh(), NO_TAP, step=1)


def their_logits(model, tokens):
    return model(tokens[:-1].t()).logits.transpose(0, 1)


def their_loss(model, trainer, step):
    tokens = trainer.inputs.dataset.draw(0, step, trainer.job.batch_size)
    return F.cross_entropy(their_logits(model, tokens).flatten(0, 1), tokens[1:].flatten())


@pytest.mark.parametrize("tied", [False, True])
def test_logits_and_gradients_agree_with_transformers(llama_folder, tied):
    theirs = AutoModelForCausalLM.from_pretrained(llama_folder[tied])
    ours = trainer_for(Job(model=llama_folder[tied], seq_len=24))
    tokens = torch.randint(259, (25, 3), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours.model.logits(Text.batch(tokens), FLOW), their_logits(theirs, tokens))

    their_loss(theirs, ours, 1).backward()
    gradients, weights = ours.compute(1, NO_TAP).shards, ours.inputs.architecture.weights()
    assert len(gradients) == len(list(theirs.parameters()))
    for name, gradient in gradients.items():
        torch.testing.assert_close(gradient, theirs.get_parameter(weights[name].hugging_face_name).grad.view(-1))


@pytest.mark.parametrize(("schedule", "third"), [("cosine", 0.775), ("linear", 0.7)])
def test_training_follows_transformers_with_torchs_adamw(llama_folder, schedule, third):
    job = Job(model=llama_folder[False], steps=5, warmup_steps=2, lr=0.01, clip=0.5, seq_len=16, schedule=schedule)
    ours, losses = train_job(job)
    theirs = AutoModelForCausalLM.from_pretrained(job.model)
    groups = [
        {"params": [each for each in theirs.parameters() if each.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, share in enumerate([0.5, 1, third, 1.1 - third, 0.1], start=1):
        loss = their_loss(theirs, ours, step)
        assert losses[step - 1] == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * share
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.model.weights["head.weight"], theirs.lm_head.weight, atol=1e-4, rtol=0)


def test_sam_and_z_loss_follow_their_definitions(llama_folder):
    ours = trainer_for(Job(model=llama_folder[False], seq_len=16, sam_rho=0.1, z_loss=0.01))
    theirs, tokens = AutoModelForCausalLM.from_pretrained(llama_folder[False]), ours.inputs.dataset.draw(0, 1, 4)

    def gradients():
        loss = their_loss(theirs, ours, 1) + 0.01 * their_logits(theirs, tokens).logsumexp(-1).square().mean()
        return torch.autograd.grad(loss, list(theirs.parameters()))

    first = gradients()
    for parameter, gradient in zip(theirs.parameters(), first, strict=True):
        parameter.data += 0.1 * gradient / torch.nn.utils.get_total_norm(first)
    torch.testing.assert_close(ours.compute(1, NO_TAP).shards["head.weight"], gradients()[-1].view(-1))


def test_packed_answers_are_chosen_as_if_each_were_scored_alone(llama_folder):
    theirs = AutoModelForCausalLM.from_pretrained(llama_folder[True])
    rng = random.Random(1)

    def text(length):
        return "".join(rng.choices("abcdefghijklmnop", k=length))

    def score(prompt, answer):
        prompt, answer = list(prompt.encode()), list(f" {answer}".encode())
        logits = theirs(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return -F.cross_entropy(logits, torch.tensor(answer)).item()

    questions = [Question(text(1 + n), tuple(text(k) for k in (3, 1, 4, 2)), n % 4) for n in range(12)]
    scores = torch.tensor([[score(each.prompt, answer) for answer in each.answers] for each in questions])
    choices, ours = Choices(questions, str.encode, seq_len=32), trainer_for(Job(model=llama_folder[True])).model
    assert choices.answer(ours, Mesh(), NO_TAP) == scores.argmax(1).tolist()

    epoch = choices.draw(seed=0, step=1, count=12)
    loss = choices.loss(epoch, ours.token_losses(choices.batch(epoch), FLOW), Mesh().tp)
    assert loss.item() == pytest.approx(F.cross_entropy(scores, torch.tensor(choices.labels)).item(), rel=1e-5)


@pytest.mark.slow
@torch.no_grad()
def test_logits_agree_with_transformers_on_smollm2(tmp_path):
    folder, text = hub_model("HuggingFaceTB/SmolLM2-135M"), "The capital of France is Paris, on the river Seine."
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids.t()
    (tmp_path / "text").write_text(text)
    ours = trainer_for(Job(model="HuggingFaceTB/SmolLM2-135M", data=tmp_path / "text", seq_len=len(tokens) - 1))
    assert ours.inputs.dataset.draw(0, 1, 1).equal(tokens)
    expected = their_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)
    torch.testing.assert_close(ours.model.logits(Text.batch(tokens), FLOW), expected, atol=1e-3, rtol=0)
