"""Exit code 0 says that what was asked for was tested, and that nothing wrong was found."""

import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.programs import SCRIPTS
from tests.support.scripts import written_script

SCALER = "scaler = torch.amp.GradScaler('cpu', init_scale={})"


@pytest.fixture
def script(tmp_path):
    return partial(written_script, tmp_path)


def causes(run):
    return [each["kind"] for each in run.result["causes"] if each["confirmed"]]


def warnings(run):
    return [each["kind"] for each in run.result["warnings"] if each["kind"] != "same-device"]


@pytest.mark.parametrize(
    ("options", "lines", "code", "said"),
    [
        ("--steps 9", {}, 13, "after 4 of the 9 steps"),
        ("--steps 4", {"each_step": "if step == 3: sys.exit()"}, 13, "after 2 of the 4 steps"),
        ("--steps 4", {}, 0, "of 4 steps"),
        ("--max-steps 9", {}, 0, "of 4 steps"),
        ("--max-steps 2", {}, 0, "of 2 steps"),
        ("--max-steps 9", {"each_step": "continue"}, 13, "never stepped"),
        ("", {"each_step": "loss.backward(); continue"}, 13, "never stepped"),
        ("", {"each_step": "loss = loss + (0 * loss).sqrt()"}, 14, "not finite is at step 1, backward 1"),
        ("", {"before": SCALER.format(1), "each_step": "loss = loss + (0 * loss).sqrt()"}, 13, "finite gradients"),
        ("--steps 2", {"before": SCALER.format(1), "each_step": "loss = loss / 0", "steps": 10**9}, 13, "finite"),
        ("", {"before": SCALER.format(2.0**127), "each_step": "loss = loss * 8", "steps": 12}, 0, "agree"),
    ],
)
def test_a_check_passes_only_if_the_script_trained_as_long_as_was_asked(
    command_here, script, options, lines, code, said
):
    run = command_here("check", *options.split(), *script(**lines))
    assert run.code == code and said in run.result["reason"], run.stdout


def test_a_run_that_ends_before_its_trace_is_inconclusive_and_has_no_cause(command_here, script):
    command_here("record", "--trace", "t", *script(steps=5), out="recorded")
    short = command_here("verify", "--trace", "t", *script(steps=2), out="short")
    assert (short.code, short.result["causes"]) == (13, []) and "2 of the trace's 5 steps" in short.result["reason"]
    assert command_here("verify", "--trace", "t", "--steps", "2", *script(steps=2), out="asked").code == 0
    wrong = command_here("verify", "--trace", "t", *script(each_step="scale = 2", steps=2), out="wrong")
    assert (wrong.code, wrong.first) == (10, (2, 0, "input", "Sequential"))


@pytest.mark.parametrize("before", ["", "torch.manual_seed(1)"])
def test_a_resume_that_loads_nothing_fails_the_resume_test(command_here, script, before):
    command_here("record", "--trace", "t", *script(), out="recorded")
    run = command_here("verify", "--trace", "t", "--step-offset", "auto", *script(before))
    assert (run.code, causes(run)) == (10, ["not-resumed"]), run.stdout


@pytest.mark.parametrize(
    ("habits", "site"),
    [
        (["own noise"], "4.bias"),
        (["read"], "1.mean"),
        pytest.param(["read", "sharded"], "1.mean", marks=pytest.mark.slow),
        (["read", "reduced"], None),
        (["read", "broadcast"], None),
        ([], None),
    ],
)
def test_replicas_that_differ_fail_unless_training_never_reads_them(command_here, habits, site):
    run = command_here("check", "--", sys.executable, SCRIPTS / "replicas.py", *habits)
    assert (run.code, causes(run), warnings(run)) == ((10, ["replicas-differ"], []) if site else (0, [], [])), (
        run.stdout
    )
    assert not site or f"the same {site}," in run.result["reason"]


@pytest.mark.parametrize(("options", "habit"), [(("--allow", "replicas-differ"), "own noise"), ((), "apart")])
def test_ranks_that_differ_on_purpose_are_only_warned_of(command_here, options, habit):
    run = command_here("check", *options, "--", sys.executable, SCRIPTS / "replicas.py", habit)
    assert (run.code, warnings(run)) == (0, ["replicas-differ"]), run.stdout


def test_the_one_listing_whose_order_matters_fails_and_is_named(command_here, script, tmp_path):
    for name in "123":
        (tmp_path / "shards" / name).mkdir(parents=True)
    harmless = "len(os.listdir('shards'))\n" * 4
    run = command_here("check", "--no-diagnose", *script(f"{harmless}scale = int(next(Path('shards').glob('*')).name)"))
    assert (run.code, causes(run)) == (10, ["unsorted-listing"]) and run.result["causes"][0]["source"] == "train.py:11"


CACHES = {
    "a file": """if not (cache := Path('scale.json')).exists(): cache.write_text(str({}))
scale = json.load(open(cache))""",
    "a folder": """if not os.path.isdir('made'): os.mkdir('made'), numpy.save('made/a', {})
scale = float(numpy.load('made/a.npy'))""",
    "a database": """import sqlite3; db = sqlite3.connect('cache.db'); db.execute('create table if not exists t(x)')
if not db.execute('select x from t').fetchall(): db.execute('insert into t values(?)', [{}]), db.commit()
((scale,),) = db.execute('select x from t')""",
    "a try": """try: scale = pickle.load(open('s', 'rb'))
except OSError: Path('s').write_bytes(pickle.dumps(scale := {}))""",
}


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(("value", "found"), [("random.random()", ["unseeded-python"]), ("0.5", [])])
def test_what_made_a_cache_is_compared_too(command_here, script, cache, value, found):
    run = command_here("check", *script(CACHES[cache].format(value)))
    assert (run.code, causes(run), warnings(run)) == (10 * bool(found), found, []), run.stdout


def test_a_later_run_that_finds_its_work_done_is_told_so(command_here, script):
    run = command_here("check", *script("if os.path.exists('done'): sys.exit()", "Path('done').touch()"))
    assert (run.code, causes(run)) == (10, ["leftover-state"]), run.stdout


def test_a_file_from_before_the_check_is_an_input(command_here, script, tmp_path):
    (tmp_path / "scale.json").write_text("0.5")
    run = command_here("check", *script(CACHES["a file"].format("random.random()")))
    assert run.code == 0 and len(list((run.folder / "logs").iterdir())) == 2


def test_a_download_is_not_fetched_again(command_here, script):
    class Data(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200), self.end_headers(), self.wfile.write(b"0.25")

    requests = []
    with HTTPServer(("127.0.0.1", 0), Data) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        fetch = f"urllib.request.urlretrieve('http://127.0.0.1:{server.server_port}/', 'data')"
        lines = f"import urllib.request\nif not os.path.exists('data'): {fetch}\nscale = json.load(open('data'))"
        run = command_here("check", *script(lines))
        server.shutdown()
    assert (run.code, warnings(run), len(requests)) == (0, [], 1), run.stdout


@pytest.mark.parametrize(
    "save",
    [
        "numpy.savez_compressed('out', weights=array)",
        "numpy.savetxt('out.csv', array)",
        "array.tofile('out.dat')",
        "pickle.dump({'weights': array, 'time': time.time()}, open('out.pickle', 'wb'))",
    ],
)
def test_saved_arrays_must_be_the_same_unless_that_is_allowed(command_here, script, save):
    def check(noise, *options, out):
        return command_here("check", *options, *script(after=f"array = numpy.ones(3) * {noise}\n{save}"), out=out)

    same, other = check("2", out="same"), check("os.getpid()", "--no-diagnose", out="other")
    allowed = check("os.getpid()", "--allow", "files-differ", out="allowed")
    assert [(run.code, warnings(run)) for run in (same, other, allowed)] == [(0, []), (10, []), (0, ["files-differ"])]
