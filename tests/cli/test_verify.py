import json
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from tests.serving import Server, tokend
from tests.tokenizer_files import edited_copy, folder, provided, reference
from tests.transport.http.calling import CHAT, HI, post
from tokend.cli.verify.command import verify
from tokend.cli.verify.probes import read_probes

TEXT = "Hello there, 123<eos> world"


def ids(text, special=True):
    return list(reference("demo").encode(text, add_special_tokens=special).ids)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers["authorization"], request))
        status, reply = self.server.answer(request)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine():
    """A mock, whose `answer` takes a request and gives a status and a reply."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(demo_server, tmp_path):
    def run(url, *flags, prompts=None, env=None):
        if prompts:
            (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, prompts)))
            flags += ("--prompts", str(tmp_path / "p.jsonl"))
        arguments = [url, "-a", demo_server.address, *flags]
        return CliRunner().invoke(verify, arguments, env=env, catch_exceptions=False)

    return run


@pytest.mark.parametrize("route", ["", "/v1/", "/tokenize", "/v1/completions/render", CHAT])
def test_tokend_agrees_with_its_own_http_routes(run, demo_server, route):
    done = run(f"http://{demo_server.http}{route}")
    assert (done.exit_code, done.output) == (0, "18 same, 0 different, 0 skipped\n")


def test_the_probes_show_that_transformers_would_differ():
    with Server(folder("smollm2"), "--no-like-transformers") as plain, Server(folder("smollm2")) as engine:
        against_engine, against_itself = (
            CliRunner().invoke(verify, [other.http, "-a", plain.address]) for other in (engine, plain)
        )
    assert against_engine.exit_code == 1 and "numbers: first difference" in against_engine.output
    assert against_itself.exit_code == 0


def test_what_synth_writes_is_read(run, demo_server, tmp_path):
    lines = tokend("synth", "demo", "--count", 2, "--tokens", 60, "--turns", 2).stdout
    (tmp_path / "chats").write_text(lines)
    assert all(probe.is_chat for probe in read_probes(tmp_path / "chats"))
    assert run(demo_server.http, "--prompts", str(tmp_path / "chats")).output.startswith("4 same, 0 d")


@pytest.mark.parametrize(
    ("cause", "theirs"),
    [
        ("BOS", lambda: ids(TEXT, special=False)),
        ("BOS", lambda: ids(f"<bos>{TEXT}")),
        ("EOS", lambda: ids(f"{TEXT}<eos>")),
        ("leading space", lambda: ids(f" {TEXT}")),
        ("leading space", lambda: ids(TEXT.replace("> ", ">"))),
        ("truncation", lambda: ids(TEXT)[:4]),
        ("truncation", lambda: ids(TEXT)[:1] + ids(TEXT)[-3:]),
        ("normalization", lambda: ids(TEXT.lower())),
        ("special tokens", lambda: ids("Hello there, 123<e") + ids("os> world", special=False)),
        ("splitting", lambda: ids("Hello t") + ids(TEXT.removeprefix("Hello t"), special=False)),
        ("vocabulary", lambda: [each + 1 for each in ids(TEXT)]),
        ("vocabulary", lambda: [10**7]),
    ],
)
def test_the_likely_cause(run, engine, cause, theirs):
    engine.answer = lambda _: (200, {"tokens": theirs()})
    done = run(engine.url, "--json", prompts=[{"prompt": TEXT}])
    assert (done.exit_code, json.loads(done.stdout)["cause"]) == (1, cause)


def test_a_template_is_blamed_and_shown_in_context(run, engine, demo_server):
    ours = post(demo_server.http, CHAT, messages=HI)["token_ids"]
    theirs = ids("<start_of_turn>system\nBe good.<end_of_turn>\n") + ours[1:]
    engine.answer = lambda _: (200, {"token_ids": theirs})
    done = run(engine.url + CHAT, "--show", "1", prompts=[{"messages": HI}] * 3)
    assert done.exit_code == 1 and done.output.count("p.jsonl:") == 1
    assert "p.jsonl:1: first difference at token 2" in done.output
    assert (
        f"'<start_of_turn>' [{ours[2]}:" in done.output and f"'<start_of_turn>' [{theirs[2]}:" in done.output
    )
    assert done.output.endswith("0 same, 3 different (template: 3), 0 skipped\n")


def test_refusals(run, engine):
    engine.answer = lambda request: (
        (200, {"tokens": ids("a")})
        if "b" not in request.values()
        else (400, {"error": {"message": "no\x1b"}})
    )
    done = run(engine.url, prompts=["a", "b"])
    assert done.exit_code == 0 and "400 'no\\x1b'" in done.output and "1 skipped" in done.output
    assert run(engine.url, prompts=["b"]).exit_code == 2
    done = run(engine.url, prompts=[{"messages": [{"role": "pirate", "content": "a"}]}])
    assert done.exit_code == 1 and "only tokend refused" in done.output


def test_trouble_is_not_taken_for_a_difference(run, engine):
    for answer, words in [
        ((401, {}), "--engine-token-file"),
        ((404, {}), "--engine-model"),
        ((307, {}), "307"),
        ((200, {"tokens": ["a"]}), "no list of ids"),
    ]:
        engine.answer = lambda _, answer=answer: answer
        done = run(engine.url)
        assert done.exit_code == 2 and words in done.output
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = run(f"127.0.0.1:{unused.getsockname()[1]}")
    assert done.exit_code == 2 and "cannot call the engine" in done.output
    assert run("ftp://127.0.0.1").exit_code == run(engine.url, "--model", "other").exit_code == 2


def test_the_engine_gets_only_its_own_key_and_name(run, engine):
    engine.answer = lambda _: (200, {"tokens": ids("a")})
    run(engine.url, prompts=["a"], env={"TOKEND_TOKEN": "ours"})
    run(f"{engine.url}/x/tokenize", "--engine-model", "m", prompts=["a"], env={"TOKEND_ENGINE_TOKEN": "key"})
    assert engine.seen == [
        ("/tokenize", None, {"prompt": "a"}),
        ("/x/tokenize", "Bearer key", {"model": "m", "prompt": "a"}),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", " é\u2028a\r\n\r\n{b}\r\n"),
        ("p.txt", '{"n": 1, "prompt": " é\u2028a"}\r\n\r\n{"prompt": "{b}"}'),
        ("p", '[\n  {"prompt": " é\u2028a"},\n  "{b}"\n]\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert [probe.request for probe in read_probes(tmp_path / name)] == [
        {"prompt": " é\u2028a"},
        {"prompt": "{b}"},
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n\n", "no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": \n', "p:3 is not valid JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}', "p:2 has no prompt"),
        (b'{"messages": "a"}', '"messages" at'),
        (b"caf\xe9", "not valid UTF-8"),
        ("ab".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, words):
    (tmp_path / "p").write_bytes(content)
    with pytest.raises(click.ClickException, match=words):
        read_probes(tmp_path / "p")


def test_a_model_that_vllm_renders_with_its_own_code(engine, tmp_path):
    (edited_copy(tmp_path) / "config.json").write_text(
        '{"architectures": ["Qwen4MoeForConditionalGeneration"]}'
    )
    engine.answer = lambda request: (200, {"tokens": ids(request.get("prompt") or json.dumps(request))})
    with Server(tmp_path, "--alias", "lora") as server:
        arguments = [f"{engine.url}/tokenize", "-a", server.address, "--model", "lora", "--show", 99]
        done = CliRunner().invoke(verify, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 1 and "only tokend refused it" in done.output
    assert "likely cause: template" not in done.output and "--tokenizer-mode qwen4" in done.output


def test_transformers_drops_mistrals_leading_space():
    script = Path(__file__).with_name("transformers_engine.py")
    command = [provided("TOKEND_TEST_REFERENCE_PYTHON"), script, folder("mistral")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as engine:
        try:
            with Server(folder("mistral"), "--no-like-transformers") as server:
                url = f"http://127.0.0.1:{int(engine.stdout.readline())}/tokenize"
                done = tokend("verify", url, "-a", server.address, "--json")
            with Server(folder("mistral")) as server:
                assert tokend("verify", url, "-a", server.address).returncode == 0
        finally:
            engine.kill()
    findings = {finding["name"]: finding for finding in map(json.loads, done.stdout.splitlines())}
    assert done.returncode == 1 and findings["plain text"]["result"] == "same"
    hello = findings["leading space"]
    assert [token["id"] for token in hello["tokend"]["tokens"]] == [1, 28705, 6312, 28709]
    assert [token["id"] for token in hello["engine"]["tokens"]] == [1, 6312, 28709]
    assert {finding["cause"] for finding in findings.values() if "cause" in finding} == {"leading space"}
