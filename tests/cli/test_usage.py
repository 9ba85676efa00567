import os
import socket
import subprocess
import sys

import pytest

from pairing.cli.main import dispatch
from pairing.errors import UsageError
from tests.support.commands import PAIRING, QUICK, pairing
from tests.support.events import handshake, mismatch, replay, step, store
from tests.support.programs import ROOT, program


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run --steps 0", "--steps 0"),
        ("run --lr nan", "--lr nan"),
        ("run --colour red", "--colour"),
        ("run --tp 3", "--tp 3 does not divide this model's 4 key-value heads; use 1, 2 or 4"),
        ("run --tp 2 --seq-len 7", "use --seq-len 8"),
        ("run --data missing.txt", "missing.txt: No such file"),
        ("run --data empty.txt", "empty.txt is empty"),
        ("run --model .", "no config.json"),
        ("run --task multiple-choice", "needs --data and --eval-data"),
        ("run --http nowhere", "write HOST:PORT"),
        ("run --out .", "never overwritten"),
        ("train --inject site=head,role=suspect", "no suspect"),
        ("coordinator --listen 0.0.0.0:0", "PAIRING_TOKEN"),
        ("worker", "--role"),
        ("worker --role suspect --nnodes 2", "needs --master-addr"),
        ("worker --role suspect --tls-ca empty.txt", "--tls-ca empty.txt"),
        ("worker --role suspect --token-file empty.txt", "is empty"),
        ("run --resume .", "not a run folder"),
        ("run --tp 2 -- python", "--tp is for the built-in job"),
        ("check --vary A=1 -- python", "two or more"),
        ("check -- no-such-program", "no such program"),
        ("launch slurm --suspect a;b --reference c", "not the name of one node"),
        ("launch slurm --suspect a --nodes a,b", "or else --nodes"),
        ("sweep --nodes 100000", "from 2 to 4,096 nodes"),
        ("sweep --nodes 1", "from 2 to"),
        ("sweep --nodes a,b,a", "a is given twice"),
        ("sweep --nodes n[1-4]", "launch slurm"),
        ("sweep --nodes 2 --listen 0.0.0.0:0", "PAIRING_TOKEN"),
        ("sweep --listen 127.0.0.1:0", "give --nodes too"),
        ("sweep --nodes 2 --tp 3", "does not divide"),
        ("sweep --inject site=head", "give node="),
        ("sweep --nodes a,b --inject site=head,node=c", "no such node"),
        ("sweep --save-trace empty.txt", "never overwritten"),
        ("sweep --trace empty.txt", "not a trace"),
        ("sweep --dtype bfloat16 -- python", "for the built-in job"),
        ("sweep --device cpu --dp 512", "a vote needs two nodes"),
        ("run --rounds 2 --checkpoint-every 1", "many short ones"),
        ("run --rounds 2 -- python", "--rounds is for the built-in job"),
        ("history empty.txt", "not a folder"),
        ("record --trace t --deterministic", "is for a command"),
        ("verify --trace empty.txt --preset soak", "--preset"),
        ("check --steps 5 --max-steps 3 -- python", "cannot be reached"),
        ("check --allow everything -- python", "replicas-differ"),
        ("run --allow files-differ", "the built-in job has none"),
        ("worker --role suspect --host a\x1b[2Jb", "no control character"),
    ],
)
def test_a_usage_error_comes_before_anything_is_started_or_written(tmp_path, monkeypatch, line, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    with pytest.raises(UsageError, match=said):
        dispatch(line.split())
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_a_port_in_use_is_one_line_and_exit_2(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        run = pairing("coordinator", flag, f"127.0.0.1:{taken.getsockname()[1]}", out=tmp_path / "run")
    assert (run.code, run.stdout, len(run.stderr.splitlines())) == (2, "", 1) and "in use" in run.stderr
    assert not (tmp_path / "run").exists()


def test_what_only_a_worker_can_know_is_a_usage_error_too(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    run = pairing("run", *QUICK, "--data", tmp_path / "short.txt", out=tmp_path / "run")
    assert run.code == 2 and "only 9 tokens" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize(("command", "code"), [("status", 11), ("history", 0)])
def test_a_reader_that_has_had_enough_changes_no_exit_code(command, code):
    reader, writer = os.pipe()
    os.close(reader)
    line = [*PAIRING, command, ROOT / "tests/stored/format-1/run"]
    done = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (code, "")


def test_a_stored_name_cannot_act_on_the_terminal(tmp_path, capsys):
    store(tmp_path, [*handshake(host="a\x1b[2J\rb"), mismatch(1), *replay(1, suspect=[1]), step(1)])
    for command in ("status", "history"):
        dispatch([command, str(tmp_path)])
        assert r"a\x1b[2J\rb" in (said := capsys.readouterr().out) and not {"\x1b", "\r"} & set(said)


def test_help_answers_without_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pairing", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "coordinator" in done.stdout and "cyclopts" in imported and not imported & {"torch", "grpc", "numpy"}


def test_the_shell_scripts_pass_shellcheck():
    files = [path for folder in ("scripts", ".ci", "deploy") for path in (ROOT / folder).rglob("*") if path.is_file()]
    scripts = [path for path in files if path.read_bytes().startswith((b"#!/usr/bin/env bash", b"#!/bin/sh"))]
    assert len(scripts) > 4 and subprocess.run([program("shellcheck"), *scripts]).returncode == 0


def test_help_is_grouped_by_subject_with_the_common_options_first(capsys):
    dispatch(["run", "--help"])
    text = capsys.readouterr().out
    places = [text.index(words) for words in ("─ Run ─", "--duration", "─ Model and data ─", "─ Training ─", "--beta2")]
    assert places == sorted(places)


def test_the_help_of_verify_leaves_out_what_a_trace_decides(capsys):
    dispatch(["verify", "--help"])
    text = capsys.readouterr().out
    assert "--allow" in text and "--max-steps" in text and "--lr" not in text and "--mode" not in text
