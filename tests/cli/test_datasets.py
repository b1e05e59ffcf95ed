"""`--jsonl`, `--source` and `--fit-tokens`. Most run the command in this process, which is far cheaper."""

import codecs
import gzip
import json
import os
import pty
import subprocess

import pytest
from click.testing import CliRunner

from tests.serving import TOKEND, Server
from tests.text.prompts.renderers.template.conversations import assistant, user
from tests.tokenizer_files import DEMO, folder, reference
from tokend.cli import main, rows

TEXTS = ["Hello world", "", "Grüße\r\n🦜 \u2028 <eos>", 'a "quoted" } text']
CHAT = [user("One"), assistant("Two"), user("Three")]


def ids(text):
    return reference("demo").encode(text).ids


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values).encode()


def printed(done):
    assert done.exit_code == 0, done.stderr
    return list(map(json.loads, done.stdout_bytes.splitlines()))


def invoke(*arguments, input=b""):
    return CliRunner().invoke(main.tokend, list(map(str, arguments)), input, catch_exceptions=False)


@pytest.fixture(params=["server", "source"])
def run(request, demo_server):
    where = ["-a", demo_server.address] if request.param == "server" else ["--source", DEMO]
    return lambda *arguments, input=b"": invoke(*arguments, *where, input=input)


def test_rows_come_back_in_order_across_batches(run):
    given = [{"n": n, "body": f"{n} {TEXTS[n % 4]}"} for n in range(rows.BATCH_ROWS + 50)]
    done = run("encode", "--jsonl", "--field", "body", input=lines(*given))
    assert printed(done) == [row | {"ids": ids(row["body"])} for row in given] and not done.stderr
    done = run("count", "--field", "body", input=lines(*given[:4]))
    assert printed(done) == [row | {"count": len(ids(row["body"]))} for row in given[:4]]


def test_other_fields_stay_as_they_were_written(run):
    row = b'{"x": 1.10, "big": 123456789012345678901234567890, "nan": NaN, "\\u0074ext": "Hi" }'
    assert run("count", "--jsonl", input=row).stdout_bytes == row[:-1] + b',"count":%d}\n' % len(ids("Hi"))


def test_files_as_people_save_them(run, tmp_path):
    clean = lines(*({"text": text} for text in TEXTS))
    saved = [
        clean,
        codecs.BOM_UTF8 + clean.replace(b"\n", b"\r\n"),
        b"\n" + clean.replace(b"\n", b" \n\n"),
        clean[:-1],
    ]
    for number, content in enumerate(saved):
        (tmp_path / str(number)).write_bytes(content)
    expected = [{"text": text, "ids": ids(text)} for text in TEXTS] * len(saved)
    assert printed(run("encode", "--jsonl", *(f"--file={path}" for path in tmp_path.iterdir()))) == expected


BAD_ROWS = {
    b'{"text": "cut sho': "not valid JSON",
    b'{"text": "a"}\r{"text": "b"}': "ended by LF",
    b'["text"]': "not a JSON object",
    b'{"txet": "a"}': "no field 'text'; name one of its fields with --field: 'txet'",
    b'{"text": null}': "is null, not a string",
    b'{"text": [{"role": "user"}]}': "add --chat",
    b'{"text": "caf\xe9"}': "not valid UTF-8 at byte 13",
    b'{"text": "\\ud83e"}': "lone surrogate",
    b'{"text": "a", "count": 3}': "--output-field",
    b'{"text": "a", "x": %b}' % (b"[" * 20_000): "nested too deeply",
    b'{"text": "%b"}' % (b"a" * 100_000): "split it",
    gzip.compress(b"{}", mtime=0): "decompress it",
}


def test_bad_rows(run, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 30_000)
    data = b'{"text": "a"}\n\n' + b"\n".join(BAD_ROWS) + b'\n{"text": "b"}\n'
    stopped = run("count", "--jsonl", input=data)
    assert stopped.exit_code == 1 and json.loads(stopped.stdout)["text"] == "a"
    assert "line 3 of standard input" in stopped.stderr and "--skip-bad-rows" in stopped.stderr

    done = run("count", "--jsonl", "--skip-bad-rows", input=data)
    assert [row["text"] for row in printed(done)] == ["a", "b"]
    *named, summary = done.stderr.splitlines()
    for number, (message, words) in enumerate(zip(named, BAD_ROWS.values(), strict=True), 3):
        assert f"line {number} of" in message and words in message
    assert summary == f"Skipped {len(BAD_ROWS)} of {len(BAD_ROWS) + 2} rows."
    assert run("count", "--field", "other", "--skip-bad-rows", input=data).exit_code == 1


def test_another_format_or_api_is_named(run):
    assert "is a Parquet file" in run("count", "--jsonl", input=b"PAR1\x15\x04\xff").stderr
    chats = lines({"messages": CHAT}, {"messages": CHAT, "system": "Be brief."})
    done = run("count", "--chat", "--jsonl", input=chats)
    assert "line 2 of" in done.stderr and "give --api messages" in done.stderr
    done = run("count", "--chat", "--jsonl", input=b'\n{"messages": [], "temperature": NaN}')
    assert "line 2 of" in done.stderr and "has NaN" in done.stderr


def test_no_generation_prompt_is_refused_where_it_would_be_ignored():
    done = invoke("count", "--no-generation-prompt", "--source", folder("gptoss"), json.dumps(CHAT))
    assert done.exit_code == 1 and "drop --no-generation-prompt" in done.stderr


def test_a_servers_limits_fail_only_the_rows_that_are_over_them():
    data = lines(*({"text": "a" * size} for size in (1, 2, 3, 9000, 4, 5)))
    with Server("--max-batch-items", 2, "--max-request-bytes", 8192) as server:
        done = invoke("count", "--jsonl", "--skip-bad-rows", "-a", server.address, input=data)
        assert [len(row["text"]) for row in printed(done)] == [1, 2, 3, 4, 5] and "line 4 of" in done.stderr
        done = invoke("count", "--jsonl", "--skip-bad-rows", "-a", server.address, "-m", "absent", input=data)
        assert done.exit_code == 1 and "stopped before line 1" in done.stderr


def test_options_add_their_fields(run):
    flags = ["--output-field", "input_ids", "--max-tokens", 6, "--offsets", "utf16", "--no-special-tokens"]
    [row] = printed(run("encode", *flags, input=lines({"text": "🦜a river and a bridge", "ids": 0})))
    assert row["input_ids"] == ids(row["text"])[1:7] and row["truncated"] and row["ids"] == 0
    assert row["offsets"][:5] == [[0, 2]] * 4 + [[2, 3]]


def test_chats(run, client):
    tools = [{"type": "function", "function": {"name": "look"}}]
    expected = client.render({"messages": CHAT, "tools": tools}).ids
    for flags, row in (
        (["--jsonl"], {"id": 1, "messages": CHAT, "tools": tools}),
        (["--field", "turns"], {"turns": CHAT, "tools": tools}),
        (["--field", "body"], {"body": {"messages": CHAT, "tools": tools}}),
    ):
        assert printed(run("encode", "--chat", *flags, input=lines(row))) == [row | {"ids": expected}]
    [row] = printed(run("encode", "--jsonl", "--no-generation-prompt", input=lines({"messages": CHAT[:2]})))
    assert row["ids"] == client.encode_chat(CHAT[:2], add_generation_prompt=False).ids


def test_fit_tokens(run, client):
    least = len(client.encode_chat(CHAT[2:]))
    done = run("count", "--fit-tokens", least, json.dumps(CHAT))
    assert (done.stdout, done.stderr) == (f"{least}\n", "Dropped 2 messages of the input.\n")
    [row] = printed(run("count", "--jsonl", "--fit-tokens", least, input=lines({"messages": CHAT})))
    assert (row["count"], row["dropped_messages"]) == (least, 2)
    [row] = printed(run("count", "--jsonl", "--chat", input=lines({"messages": CHAT, "fit_tokens": least})))
    assert (row["count"], row["dropped_messages"]) == (least, 2)
    assert f"needs {least} ids" in run("encode", "--fit-tokens", least - 1, json.dumps(CHAT)).stderr


def test_chat_on_json_lines_names_a_bad_row_and_can_go_on(run, client):
    data = lines({"messages": CHAT}) + b'\n{"messages": [\n' + lines({"messages": [{"role": "x"}]}, CHAT)
    stopped = run("count", "--chat", input=data)
    assert stopped.exit_code == 1 and "line 3 of the input: the row is not valid JSON" in stopped.stderr
    done = run("count", "--chat", "--skip-bad-rows", input=data)
    assert printed(done) == [len(client.encode_chat(CHAT))] * 2
    assert "line 4 of the input: the chat template refused" in done.stderr


def test_json_lines_as_one_text_get_a_hint(run, tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes(lines({"text": "a"}))
    done = run("encode", "-f", path)
    assert list(map(int, done.stdout.split())) == ids(path.read_text()) and "--jsonl" in done.stderr
    assert not run("encode", json.dumps(CHAT, indent=1)).stderr


@pytest.mark.parametrize(
    "flags",
    [["--offsets", "utf16", TEXTS[2]], ["--chat", "--json", "--escape-content", json.dumps([user("<eos>")])]],
)
def test_source_prints_what_a_server_does(demo_server, flags):
    assert printed(invoke("encode", "--source", DEMO, *flags)) == printed(
        invoke("encode", "-a", demo_server.address, *flags)
    )


def test_output_starts_before_the_input_ends_and_a_terminal_shows_progress(demo_server):
    reader, terminal = pty.openpty()
    command = [*TOKEND, "count", "--jsonl", "-a", demo_server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=terminal) as process:
        process.stdin.write(lines({"text": "a"}) * rows.BATCH_ROWS)
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["count"] == len(ids("a"))
        assert b"1,024 rows" in os.read(reader, 4096)
        process.stdin.close()
        assert process.wait() == 0
    os.close(reader)
    os.close(terminal)
