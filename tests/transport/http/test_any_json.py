"""No JSON gives a 500. Each body is a generated request in which a few values have been replaced."""

import contextlib
import copy
import http.client
from collections import Counter
from pathlib import Path
from random import Random

import pytest

import conformance
from conformance.answers import post
from conformance.cases import any_request
from tests.serving import Server
from tests.tokenizer_files import edited_copy, reference
from tokend.text.prompts.renderers.harmony.harmony import Control
from tokend.transport.http.routes import ROUTES

COUNT = 300
PATHS = [path for path, method in ROUTES.items() if method == "POST" and "derender" not in path]
VALUES = [None, True, 0, -1, 1.5, 10**30, "", "x", "\ud800", [], [None], [[]], ["x"], [{}], {}, {"": {}}]
# Names that the readers know, and that the generated requests seldom or never have.
RARE = ["image", "image_url", "input_image", "source", "uuid", "width", "tokens", "namespace", "custom"]
RARE += ["mm_processor_kwargs", "media_io_kwargs", "escape_content", "return_token_offsets", "tool_addition"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    parts = edited_copy(tmp_path_factory.mktemp("parts"))
    template = Path(conformance.__file__).parent / "templates" / "mirror_parts.jinja"
    first = reference("demo").get_vocab_size()
    controls = {first + n: {"content": each.value, "special": True} for n, each in enumerate(Control)}
    harmony = edited_copy(tmp_path_factory.mktemp("harmony"), config={"added_tokens_decoder": controls})
    with Server(
        "demo", f"parts={parts}", f"harmony={harmony}", f"--chat-template=parts={template}"
    ) as server:
        yield server


def places(value):
    """Each container with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(random):
    path, body = copy.deepcopy(any_request(random))
    donors = list(places(any_request(random).body))
    names = RARE + [key for _, key in donors if isinstance(key, str)]
    for _ in range(random.randint(1, 3)):
        container, key = random.choice(list(places(body)) or [(body, "x")])
        donor, donor_key = random.choice(donors)
        value = random.choice([random.choice(VALUES), donor[donor_key], random.choice(RARE)])
        if isinstance(container, dict) and random.random() < 0.4:
            if random.random() < 0.5:
                container.pop(key, None)
            key = random.choice(names)
        container[key] = copy.deepcopy(value)
    return random.choice(PATHS) if random.random() < 0.1 else path, body


@pytest.mark.parametrize("model", ["demo", "parts", "harmony"])
def test_the_answer_is_ids_or_a_refusal(server, model):
    statuses = Counter()
    with contextlib.closing(http.client.HTTPConnection(server.http, timeout=60)) as connection:
        for seed in range(COUNT):
            path, body = damaged(Random(f"{model} {seed}"))
            status, reply = post(connection, path, body | {"model": model})
            assert status == 200 or (status == 400 and reply["error"]["message"]), (
                path,
                body,
                server.logs[-1],
            )
            statuses[status] += 1
    assert min(statuses[200], statuses[400]) > COUNT / 10
    assert not [line for line in server.logs if line["level"] == "error"]


def test_the_model_named_harmony_uses_it(server):
    with server.client(model="harmony") as client:
        assert client.render({"input": "Hi"}, "responses", return_text=True).text.startswith(
            "<|start|>system"
        )
