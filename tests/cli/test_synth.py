import json
import os
import subprocess
import sys
import unicodedata

import pytest
from click.testing import CliRunner

from tests.tokenizer_files import DEMO, reference
from tokend.cli import synth as command
from tokend.errors import StartupError
from tokend.text.synth import read_corpus

TOKEND = [sys.executable, "-m", "tokend", "synth", str(DEMO)]
TEXT = read_corpus()[:3000] + "\nUn café à Zürich.\n"


def invoke(*arguments):
    arguments = [str(DEMO), "--count", "20", "--tokens", "80", *map(str, arguments)]
    return CliRunner().invoke(command.synth, arguments, catch_exceptions=False)


def test_separate_runs_write_the_same_json_lines():
    first, second = (
        subprocess.run(
            [*TOKEND, "--count", "5", "--tokens", "64", "--seed", "7"],
            capture_output=True,
            check=True,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
        )
        for hash_seed in "12"
    )
    assert (first.stdout, first.stderr) == (second.stdout, b"")
    rows = [json.loads(line) for line in first.stdout.splitlines()]
    assert [list(row) for row in rows] == [["prompt", "prompt_tokens"]] * 5
    assert [len(reference("demo").encode(row["prompt"]).ids) for row in rows] == [64] * 5


@pytest.mark.parametrize(
    ("api", "field"), [("chat", "messages"), ("messages", "messages"), ("responses", "input")]
)
def test_agents_take_turns_and_resend_their_history(client, api, field):
    lines = (
        CliRunner().invoke(command.synth, ["demo", "--agent", api, "--count", "2"]).stdout_bytes.splitlines()
    )
    first, other, second = map(json.loads, lines[:3])
    assert second[field][: len(first[field])] == first[field] != other[field] and len(first["tools"]) == 25
    assert 380_000 < len(lines[-1]) < 430_000
    assert len(client.render(lines[0], api)) < len(client.render(lines[30], api))


def test_a_closed_pipe_ends_the_run_quietly():
    arguments = [*TOKEND, "--count", "1000000", "--tokens", "200"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert "prompt" in json.loads(process.stdout.readline())
        process.stdout.close()
        assert process.wait(60) == 0
        assert b"Error" not in process.stderr.read()


def test_an_impossible_length_is_one_line_and_no_output():
    result = subprocess.run([*TOKEND, "--count", "1", "--tokens", "1"], capture_output=True, text=True)
    assert (result.returncode != 0, result.stdout) == (True, "")
    [line] = result.stderr.splitlines()
    assert "--tokens is 1" in line


def test_a_long_run_shows_progress_on_stderr(monkeypatch):
    monkeypatch.setattr(command, "PROGRESS_SECONDS", 0)
    result = invoke("--turns", 2)
    assert result.stderr.splitlines()[-1] == "40 of 40 prompts, 0 s left"
    assert [json.loads(line)["turn_index"] for line in result.stdout.splitlines()] == [0, 1] * 20


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        ("\n\n" + TEXT.replace("\n", "  \n\t\n")).encode(),
        TEXT.rstrip().encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=["bom", "crlf", "cr", "blank-lines", "no-last-newline", "decomposed"],
)
def test_how_a_corpus_was_saved_changes_nothing(tmp_path, saved):
    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "saved").write_bytes(saved)
    clean = invoke("--corpus", tmp_path / "clean").stdout
    assert clean == invoke("--corpus", tmp_path / "saved").stdout != invoke().stdout


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("one\ntwo\ncafé\n".encode("cp1252"), "not UTF-8 text at line 3"),
        ("marked".encode("utf-16"), "not UTF-8 text at line 1"),
        ("no mark".encode("utf-16-le"), "NUL bytes"),
        (None, "cannot read the corpus"),
    ],
)
def test_an_unreadable_corpus_names_the_cause(tmp_path, saved, message):
    if saved:
        (tmp_path / "corpus").write_bytes(saved)
    with pytest.raises(StartupError, match=message):
        invoke("--corpus", tmp_path / "corpus")
