"""What leaves the machine holds no argument of a script, nothing that it printed, and no input."""

import json
import shutil
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.cli.main import dispatch
from pairing.config.secrets import CommandLabels, public_line, without_arguments
from tests.support.commands import pairing
from tests.support.memory import run_job
from tests.support.programs import ROOT
from tests.support.scripts import written_script

SECRET = "hunter2"
WAYS = [
    "--secret-key",
    SECRET,
    f"+logger.api_key={SECRET}",
    f"postgres://u:{SECRET}@db",
    f"?sig={SECRET}",
    f"-p{SECRET}",
]


def shared(folder, *flags):
    assert dispatch(["report", str(folder), "--bundle", "--ocp", *flags]) == 0
    with zipfile.ZipFile(folder / "bundle.zip") as bundle:
        return {name: bundle.read(name) for name in bundle.namelist()} | {"ocp": (folder / "ocp.jsonl").read_bytes()}


def holding(files, text):
    return [name for name, content in files.items() if text.encode() in content]


@given(st.lists(st.text(), min_size=1), st.lists(st.text(), min_size=1), st.sampled_from(["torchrun", "python x.py"]))
def test_the_public_line_does_not_depend_on_the_arguments(one, other, program):
    lines = {public_line(["check", "--steps", "3", "--", *f"/opt/{program}".split(), *each]) for each in (one, other)}
    assert lines == {f"pairing check --steps 3 -- {program} ARGUMENTS"}


@pytest.mark.parametrize("second", ["-c", f"KEY={SECRET}.py", f"--key={SECRET}.py"])
def test_only_a_scripts_name_is_kept_after_python(second):
    assert without_arguments(["python", second]) == ("python", "ARGUMENTS")


def test_commands_that_differ_only_in_their_arguments_are_still_told_apart():
    label = CommandLabels().label
    assert [label("sh ARGUMENTS", each) for each in "aba"] == ["sh ARGUMENTS", "sh ARGUMENTS-2", "sh ARGUMENTS"]


def test_a_failed_scripts_arguments_and_output_stay_in_the_run_folder(tmp_path):
    command = [*written_script(tmp_path, after="print(sys.argv); raise ValueError(sys.argv[2])"), *WAYS]
    run = pairing("record", "--trace", trace := tmp_path / "t", *command, out=tmp_path / "run")
    assert run.code == 14 and SECRET in run.stdout and run.events("started")[0].command_line[-1] == WAYS[-1]
    files = shared(run.folder, "--with-inputs") | {"trace": zipfile.ZipFile(trace).read("trace.json")}
    assert not holding(files, SECRET) and b"raised ValueError" in files["README.txt"]
    assert files["reproduce.txt"].endswith(b" train.py ARGUMENTS\n")


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ("--no-diagnose", "numpy.save(sys.argv[1], os.getpid())"),
        ("--allow files-differ", "numpy.save(sys.argv[1], os.getpid())"),
        ("", "Path(sys.argv[1]).write_text(str(os.getpid()))"),
        ("--allow reads-earlier-run", "f = Path(sys.argv[1]); f.read_text() if f.exists() else f.touch()"),
        ("--no-diagnose", "scale += os.path.exists(sys.argv[1]); Path(sys.argv[1]).touch()"),
    ],
)
def test_a_file_that_is_named_after_an_argument_does_not_give_it_away(command_here, tmp_path, options, lines):
    run = command_here("check", *options.split(), *written_script(tmp_path, lines), SECRET)
    assert SECRET in run.stdout and not holding(shared(run.folder), SECRET)


def test_a_released_folder_gives_up_no_argument_either(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/release-484982f/runs/script-short", tmp_path / "run")
    assert SECRET in (folder / "events.jsonl").read_text()
    assert not holding(shared(folder) | {"page": (folder / "report.html").read_bytes()}, SECRET)


def test_no_token_can_be_read_from_a_bundle_unless_inputs_are_asked_for(tmp_path):
    run_job(tmp_path, "site=tokens,phase=input,step=1,bit=0", "site=embed,step=2", steps=2)
    without, with_inputs = shared(tmp_path), shared(tmp_path, "--with-inputs")
    assert [any(name.startswith("samples/") for name in files) for files in (without, with_inputs)] == [False, True]
    sizes = [json.loads(files["result.json"])["first_divergence"]["difference"] for files in (without, with_inputs)]
    assert sizes[0] is None and sizes[1]["elements"] == 1
