"""A difference that comes from outside torch is followed back to the script's own line."""

import sys

import pytest

from tests.support.scripts import line_at, written_script

TIMERS = "import weakref; began, name, dead = time.time(), f'run-{os.getpid()}', weakref.proxy(set())\n"
"""They differ before anything else does, and feed no tensor. The last raises when it is looked at."""
LOADER = """
class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.made = time.time()
    def __len__(self):
        return 4
    def __getitem__(self, index):
        row = [1.0, 2.0, float(index)]
        row[0] += os.getpid() % 1000  # FAULT
        return torch.tensor(row)
for batch in torch.utils.data.DataLoader(Rows(), 2, num_workers=WORKERS):
    scale = batch
"""
POOL = """
import multiprocessing
random.seed(0)
def jitter(size):
    draws = [random.random() for _ in range(size)]  # FAULT
    return sum(draws)
with multiprocessing.get_context("fork").Pool(1) as pool:
    scale = sum(pool.map(jitter, [2, 3]))
"""
THREAD = """
import queue, threading
ready = queue.Queue()
def produce():
    value = int.from_bytes(os.urandom(2))  # FAULT
    ready.put(value / 2)
threading.Thread(target=produce).start()
scale = ready.get()
"""
WORKER_SEED = """
class Noise(torch.utils.data.Dataset):
    __len__ = lambda self: 1
    def __getitem__(self, _):
        return self.rng.random()
def start_worker(number):
    info = torch.utils.data.get_worker_info()
    seed = os.getpid() + number  # FAULT
    info.dataset.rng = numpy.random.default_rng(seed)
for batch in torch.utils.data.DataLoader(Noise(), num_workers=1, worker_init_fn=start_worker):
    scale = batch.float()
"""
TIMED = """
def prepare():
    start = time.perf_counter()
    value = os.getpid() % 1000  # FAULT
    return {"value": value, "took": time.perf_counter() - start}
scale = prepare()["value"]
"""
SCRIPTS = {
    "shuffle": (
        "rows = list(range(99))\nrandom.shuffle(rows)  # FAULT\nfirst = rows[:9]\nscale = hash(tuple(first)) / 2**64",
        "unseeded-python",
    ),
    "seeded late": ("scale = numpy.random.rand()  # FAULT\nnumpy.random.seed(0)", "unseeded-numpy"),
    "forked": (POOL, "unseeded-python"),
    "private": ("rng = numpy.random.default_rng()  # FAULT\nrng.random()\nscale = rng.random()", "data"),
    "set": (
        "words = {str(n) for n in range(99)}\nids = {w: n for n, w in enumerate(words)}  # FAULT\n"
        "scale = ids['7'] + ids['8'] / 99",
        "hash-order",
    ),
    "clock": (
        "def now():\n    return time.time_ns() % 2**31  # FAULT\nstamp = now()\ntorch.manual_seed(stamp)",
        "clock-seed",
    ),
    "duration beside it": (TIMED, "unknown"),
    "worker's seed": (WORKER_SEED, "unknown"),
    "thread": (THREAD, "unknown"),
    "loader": (LOADER.replace("WORKERS", "0"), "unknown"),
    "worker": (LOADER.replace("WORKERS", "1"), "unknown"),
    "alias": (
        "config = {'gains': [1.0]}\ngains = config['gains']\ngains.append(os.getpid())  # FAULT\n"
        "scale = sum(config['gains'])",
        "unknown",
    ),
    "branch taken later": ("if os.environ['PAIRING_RUN'] == '2':  # FAULT\n    scale = 2.0", "unknown"),
    "branch taken first": ("if os.environ['PAIRING_RUN'] == '1':  # FAULT\n    scale = 2.0", "unknown"),
    "optimizer": ("for group in optimizer.param_groups:\n    group['lr'] = os.getpid() % 1000 / 1000  # FAULT", None),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_line_at_fault_is_named_and_no_timer_is(command_here, tmp_path, name):
    before, kind = SCRIPTS[name]
    run = command_here("check", *written_script(tmp_path, TIMERS + before, steps=2))
    assert run.code == 10 and "FAULT" in line_at(run.result["first_divergence"]["source"]), run.stdout
    if kind:
        assert (run.result["cause"]["kind"], run.result["cause"]["confirmed"]) == (kind, kind != "unknown"), run.stdout
        assert kind == "unknown" or run.launches <= 8
    assert "aten.lift_fresh" not in run.stdout and "detach" not in run.stdout


def test_an_unknown_cause_names_the_variable_the_call_and_what_was_ruled_out(command_here, tmp_path):
    run = command_here("check", *written_script(tmp_path, "offset = os.getpid()\nscale = offset / 7", steps=1))
    cause = run.result["cause"]
    assert "offset, after train.py:7," in cause["detail"] and "hash-order" in cause["detail"]
    assert "os.getpid" in cause["fix"] and "clock" not in run.stdout and "generator" not in run.stdout


def test_a_seed_that_comes_after_the_model_takes_four_launches(command_here, tmp_path):
    (path := tmp_path / "late.py").write_text(
        "import torch\nnet = torch.nn.Linear(2, 2)\ntorch.manual_seed(0)\nnet(torch.randn(2))"
    )
    run = command_here("check", "--", sys.executable, path)
    assert (run.result["cause"]["kind"], run.result["first_divergence"]["source"], run.launches) == (
        "unseeded-torch",
        "late.py:2",
        4,
    )


BARE = """import os, torch
weight = torch.ones(3, requires_grad=True)
rate = os.getpid() % 1000 / 1000  # FAULT
for _ in range(2):
    weight.square().sum().backward()
    weight.data -= rate * weight.grad
"""
SAVED_ONLY = """import os, torch
weight = torch.ones(3, requires_grad=True)
weight.sum().backward()
rate = os.getpid()  # FAULT
torch.save(weight * rate, "out.pt")
"""
CUSTOM = """import os, torch
class Noisy(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    @staticmethod
    def backward(_, gradient):
        return gradient * os.getpid()  # FAULT
torch.manual_seed(0)
Noisy.apply(torch.nn.Linear(2, 2)(torch.ones(2))).sum().backward()
"""
EXTRA_CALL = """import os, torch
torch.manual_seed(0)
net = torch.nn.Linear(2, 2)
x = net(torch.ones(2))
if os.environ["PAIRING_RUN"] == "1":  # FAULT
    x = net(x)
x.sum().backward()
"""


@pytest.mark.parametrize("script", [BARE, SAVED_ONLY, CUSTOM, EXTRA_CALL], ids=["bare", "saved", "custom", "call"])
def test_a_line_is_named_with_no_module_in_a_custom_backward_pass_and_for_a_branch(command_here, tmp_path, script):
    (tmp_path / "train.py").write_text(script)
    run = command_here("check", "--", sys.executable, "train.py")
    assert run.code == 10 and "FAULT" in line_at(run.result["first_divergence"]["source"]), run.stdout


def two_threads(use, order=""):
    """The worker is always first, but only because the main thread sleeps."""
    return f"""
import threading
drawn = []
def prefetch():
    drawn.append({use})  # FAULT
random.seed(0)
(worker := threading.Thread(target=prefetch)).start()
{order or "time.sleep(0.2)"}
mine = {use}
worker.join()
"""


LOCKED = (
    "import threading\nlock = threading.Lock()\ndef locked():\n    with lock:\n        return random.random()  # FAULT"
)
REPLYING = """
import queue, threading
asked, answered = queue.SimpleQueue(), queue.SimpleQueue()
def serve():
    while asked.get():
        answered.put(torch.rand(()))
threading.Thread(target=serve, daemon=True).start()
for _ in range(2):
    asked.put(True)
    scale = answered.get() + torch.rand(())
"""


def test_threads_that_wait_for_each_other_in_native_code_are_ordered(command_here, tmp_path):
    assert command_here("check", "--strict", *written_script(tmp_path, REPLYING, steps=1)).code == 0


@pytest.mark.parametrize("use", ["random.random()", "torch.rand(())", "locked()"])
def test_two_threads_that_share_a_generator_diverge_though_the_runs_agree(command_here, tmp_path, use):
    run = command_here("check", *written_script(tmp_path, LOCKED + two_threads(use) + "scale = mine", steps=1))
    assert (run.code, run.result["cause"]["kind"], run.result["cause"]["confirmed"]) == (10, "shared-generator", True)
    assert "FAULT" in line_at(run.result["causes"][0]["source"])


@pytest.mark.parametrize(
    ("order", "feeds", "warnings"), [("", "", ["shared-generator"]), ("worker.join()", "scale = mine", [])]
)
def test_a_race_that_changes_no_tensor_is_a_warning_and_ordered_threads_are_none(
    command_here, tmp_path, order, feeds, warnings
):
    run = command_here("check", *written_script(tmp_path, two_threads("random.random()", order) + feeds, steps=1))
    assert (run.code, [each["kind"] for each in run.result["warnings"]]) == (0, warnings), run.stdout
