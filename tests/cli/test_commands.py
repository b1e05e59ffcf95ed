import codecs
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import click
import pytest

from tests.serving import TOKEND, tokend
from tests.tokenizer_files import reference
from tokend.cli import main as cli

LIBRARY = reference("demo")
TEXT = "Hello €\nworld"
IDS = LIBRARY.encode(TEXT).ids
PRINTED = " ".join(map(str, IDS)) + "\n"


@pytest.fixture
def run(demo_server):
    return lambda *arguments, input=b"": tokend(
        *arguments, input=input, env={"TOKEND_ADDRESS": demo_server.address}
    )


def test_arguments_files_and_standard_input(run, tmp_path):
    saved = [TEXT.encode(), codecs.BOM_UTF8 + TEXT.encode()]
    for number, content in enumerate(saved):
        (tmp_path / str(number)).write_bytes(content)
    assert run("encode", TEXT, *(f"--file={path}" for path in tmp_path.iterdir())).stdout == PRINTED * 3
    assert run("encode", input=TEXT.encode()).stdout == PRINTED
    assert run("count", "--verbatim", input=saved[1]).stdout == f"{len(LIBRARY.encode(saved[1].decode()))}\n"


def test_a_prompts_line_ends_are_text(run):
    done = run("encode", input=b"a\r\nb")
    assert list(map(int, done.stdout.split())) == LIBRARY.encode("a\r\nb").ids and "CRLF" in done.stderr
    assert "save it as UTF-8" in run("encode", input="a".encode("utf-16")).stderr


def test_decode_reads_what_encode_prints(run):
    as_json = run("encode", "--json", TEXT).stdout
    assert json.loads(as_json) == {
        "ids": IDS, "tokens": LIBRARY.decode_tokens(IDS), "count": len(IDS), "truncated": False
    }  # fmt: skip
    assert run("decode", input=as_json.encode() * 2).stdout == f"{TEXT}\n" * 2
    assert run("decode", input=PRINTED.encode() * 2).stdout == f"{TEXT}\n" * 2
    for printed in (PRINTED, PRINTED.replace(" ", "\n"), as_json, json.dumps(IDS)):
        assert run("decode", input=printed.encode()).stdout == TEXT + "\n"
    assert json.loads(run("decode", "--json", "--keep-special-tokens", *IDS).stdout) == {
        "text": f"<bos>{TEXT}"
    }


def test_chat(run):
    request = json.dumps({"model": "demo", "messages": [{"role": "user", "content": "Hi"}]})
    reply = json.loads(run("encode", "--chat", "--json", input=request.encode()).stdout)
    assert reply["text"] == "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>assistant\n"
    assert reply["ids"] == LIBRARY.encode(reply["text"], add_special_tokens=False).ids


def test_info(run):
    [model] = json.loads(run("info", "--json").stdout)["models"]
    assert model["fingerprint"] in run("info").stdout


@pytest.mark.parametrize(
    ("arguments", "input", "words"),
    [
        (["encode"], b"caf\xe9", "not valid UTF-8 at byte 3"),
        (["encode", "--chat", "{"], b"", "not valid JSON"),
        (["encode", "--chat"], b'{"model": "absent", "messages": []}', "choose from: demo"),
        (["encode", "--chat"], b'{"chat_template": "x", "messages": []}', "--chat-template"),
        (
            ["encode", "--chat"],
            b'{"escape_content": "yes", "messages": []}',
            "escape_content is missing or wrong",
        ),
        (["encode", "-m", "absent", "a"], b"", "choose from: demo"),
        (["decode", "5", "five"], b"", "'five'"),
        (["decode", "99999"], b"", "id 99999 at position 0"),
        (["info", "-a", "unix:/no/such/socket"], b"", "check that tokend runs there"),
    ],
)
def test_errors_are_one_line(run, arguments, input, words):
    done = run(*arguments, input=input)
    assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1


def test_a_terminal_shows_boundaries_and_cannot_be_driven(demo_server):
    reader, terminal = pty.openpty()
    command = [*TOKEND, "encode", "-a", demo_server.address, "--no-special-tokens", "Hello world€\x1b"]
    subprocess.run(command, stdout=terminal, check=True, env=os.environ | {"NO_COLOR": ""})
    shown = os.read(reader, 4096).decode()
    os.close(reader)
    os.close(terminal)
    coloured = re.findall(r"\x1b\[48;5;(\d+)m(.*?)\x1b\[0m", shown)
    assert [text for _, text in coloured] == ["Hello", " world", "€", "\\x1b"]
    assert len({colour for colour, _ in coloured}) == 4


def test_the_docs_list_every_flag_and_metric(demo_server):
    docs = Path(__file__).parents[2] / "docs"
    serve = cli.tokend.get_command(click.Context(cli.tokend), "serve")
    flags = {
        (option.secondary_opts or option.opts)[0]
        for option in serve.params
        if isinstance(option, click.Option)
    }
    flags.remove("--help-all")
    assert flags == set(
        re.findall(r"^\| `(--[a-z-]+)", (docs / "configuration.md").read_text(), re.MULTILINE)
    )
    metrics = set(re.findall(r"^# TYPE (\w+)", demo_server.get("/metrics")[1], re.MULTILINE))
    assert metrics == set(re.findall(r"^\| `(tokend_\w+)", (docs / "metrics.md").read_text(), re.MULTILINE))
