"""The bundle for a hardware vendor: a summary, the reproducer, the report, and the commands that repeat the run."""

import json
import textwrap
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pairing.attribution.attributions import Reproducer, attributions_of
from pairing.attribution.reproducer import TENSOR_FILES
from pairing.report.attribution_rows import attribution_rows, describe_shapes, leading_attribution, reproducer_command
from pairing.report.facts import as_table, culprit_row
from pairing.report.page import report_page
from pairing.report.page_data import view_of
from pairing.report.result import result_json
from pairing.report.run_view import view_for
from pairing.report.sharing import FOR_OTHERS, without_commands, without_inputs
from pairing.report.status import read_run
from pairing.report.summary import headline, warning_lines
from pairing.store.events import Health
from pairing.store.folder import RunFolder
from pairing.store.handshake import Joined
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit
from pairing.verdict.rules import judge

_WIDTH = 110
_SOFTWARE = ("torch", "driver", "CUDA", "cuBLAS", "CPU capability")


def write_bundle(folder: RunFolder, *, with_inputs: bool = False) -> Path:
    """Logs and a command's arguments and output always stay out, as they may hold training text or secrets."""
    state, liveness = read_run(folder.path, *FOR_OTHERS, *(() if with_inputs else (without_inputs,)))
    nodes = (event for event in folder.events() if isinstance(event, Joined | Health))
    facts = [event.model_dump(mode="json") for event in without_commands(nodes)]
    target = folder.path / "bundle.zip"
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr("README.txt", vendor_summary(state, with_inputs=with_inputs))
        bundle.writestr("report.html", report_page(view_of(state, liveness, Path(folder.path.resolve().name))))
        bundle.writestr("result.json", result_json(state))
        for name, kind in (("environments", "joined"), ("health", "health")):
            bundle.writestr(f"{name}.json", json.dumps([each for each in facts if each["event"] == kind], indent=2))
        bundle.writestr("reproduce.txt", view_for(state).commands(folder.trace_file))
        for path in _files(folder, state, with_inputs):
            bundle.write(path, path.relative_to(folder.path))
    return target


def _files(folder: RunFolder, state: RunState, with_inputs: bool) -> Iterator[Path]:
    # No sample is safe: an embedding's values, or just the wrong rows of its gradient, name tokens too.
    if with_inputs:
        yield from sorted(folder.path.glob("samples/*.safetensors"))
    # A script's trace names its files, and has digests of ones that may hold little more than its arguments.
    if folder.trace_file.exists() and not state.workload.is_private:
        yield folder.trace_file
    for reproducer in filter(None, (each.reproducer for each in attributions_of(state).all)):
        names = ("repro.py", "operator.json", *(TENSOR_FILES if with_inputs or not reproducer.has_real_inputs else ()))
        yield from filter(Path.exists, (folder.path / reproducer.folder / name for name in names))


def vendor_summary(state: RunState, *, with_inputs: bool) -> str:
    judgement = judge(state)
    culprit, found = judgement.culprit, leading_attribution(state, judgement.culprit)
    rows = [("date", time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(state.started.time)))]
    rows += _device_rows(state, culprit) if culprit else []
    rows += attribution_rows(state, culprit)
    blocks = [
        textwrap.fill(headline(state), _WIDTH),
        "\n".join(textwrap.fill(each, _WIDTH) for each in (judgement.reason, *warning_lines(state))),
        "\n".join(as_table(rows)),
        _how_to_run(found.reproducer, culprit, with_inputs)
        if culprit and found and found.reproducer
        else "There is no reproducer.",
        "report.html shows the whole run, and reproduce.txt has the commands that repeat it with Pairing.",
    ]
    return "\n\n".join(blocks) + "\n"


def _device_rows(state: RunState, culprit: Culprit) -> Iterator[tuple[str, str]]:
    yield culprit_row(culprit)
    if culprit.device:
        yield "serial", culprit.device.serial or "not readable"
    for joined in list(state.handshake.ranks[culprit.role].values())[:1]:
        versions = joined.software | joined.environment
        yield "software", ", ".join(f"{name} {versions[name]}" for name in _SOFTWARE if name in versions)


def _how_to_run(reproducer: Reproducer, culprit: Culprit, with_inputs: bool) -> str:
    lines = [
        "To see the fault, run this on that host. It needs only torch and safetensors:",
        f"    cd {reproducer.folder} && {reproducer_command(culprit)}",
        f"It runs the operator {reproducer.runs:,} times, on {describe_shapes(reproducer.shapes)}.",
        "It exits 0 if every result is a healthy device's, 1 if any is wrong, and 2 if it cannot tell.",
        "--device cuda:N picks one GPU, --device cpu:N one core, and --runs N the number of runs.",
    ]
    if reproducer.has_real_inputs and with_inputs:
        lines.append("Its inputs are REAL tensors of the job, and may hold weights or training data.")
    elif reproducer.has_real_inputs:
        lines.append("It needs real tensors of the job, which are LEFT OUT. `pairing report --with-inputs` adds them.")
    return "\n".join(lines)
