"""Operations on large values, which are done in slices: against plain Jinja, and plain Python."""

import json
import re
from random import Random

import jinja2
import pytest

from tests.text.prompts.renderers.harmony.schemas import value
from tests.text.prompts.renderers.template.conversations import BARE, assistant, body, request, user
from tests.tokenizer_files import model
from tokend.errors import InvalidInput
from tokend.text.prompts import json_output, slices
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.prompts.escaping import escaper
from tokend.text.prompts.renderers.template.jinja import large_values
from tokend.text.prompts.renderers.template.jinja.sandbox import SANDBOX, compile_template, parse_template
from tokend.text.prompts.renderers.template.template import render

LONG = large_values.MAX_CHARS + 1
VALUES = {
    "text": " \n" * 70_000 + "aaa ß 'é' <b>\n" * 40_000 + "\n " * 70_000,
    "blank": " " * LONG,
    "tree": {"z": [1.5, None, True, {"k'": 'a"b'}] * 4000, "a": "it's\n" * 40_000, "q": "'\"\\" * 50_000},
    "keys": dict.fromkeys(map(str, range(json_output.MAX_SORTED + 1))),
    "commas": "," * LONG,
}


def rendered(expression):
    template = compile_template(parse_template("{{ " + expression + " }}"))
    return render(template, Chat([]), VALUES, Budget(32 << 20)).decode()


@pytest.mark.parametrize(
    "expression",
    [
        *("text.replace('aa', 'x')", "text | replace('\n', '')", "text.replace('a', '', 2)", "text | trim"),
        *("text | upper", "text.lower()", "text.split('<b>')", "text.rsplit('a', 1)", "text | indent(2)"),
        *(
            "text.strip('\n ')",
            "text.lstrip('\n ')",
            "text.rstrip('\n ')",
            "blank.strip(' ')",
            "text.find('b')",
        ),
        *("tree", "'x' ~ tree", "tree | string", "tree | trim", "[tree, missing]", "tree.z | join(',')"),
        *("tree | replace('None', 'null')", "commas.split(',', 1)", "keys | list | length"),
    ],
)
def test_the_result_is_jinjas(expression):
    is_same = rendered(expression) == jinja2.Template("{{ " + expression + " }}").render(VALUES)
    assert is_same


@pytest.mark.parametrize("options", ["", "sort_keys=True", "indent=1"])
def test_tojson_gives_c_no_large_value(options, monkeypatch):
    keywords = {"sort_keys": "sort" in options, "indent": 1 if "indent" in options else None}
    expected = json.dumps(VALUES["tree"], **keywords)
    sizes, encode = [], json.JSONEncoder.encode
    monkeypatch.setattr(
        json.JSONEncoder, "encode", lambda self, o: sizes.append(len(str(o))) or encode(self, o)
    )
    is_same = rendered(f"tree | tojson({options})") == expected
    assert is_same and max(sizes) == slices.SLICE_CHARS


def test_json_in_chunks_is_pythons(monkeypatch):
    rng = Random(0)
    monkeypatch.setattr(slices, "SLICE_CHARS", 2)
    for _ in range(1000):
        given = [value(rng, 4), {1: (), 2.5: (float("nan"),)}]
        encoder = json.JSONEncoder(
            ensure_ascii=rng.random() < 0.5,
            sort_keys=rng.random() < 0.5,
            indent=rng.choice([None, 0, 2, "\t"]),
            separators=rng.choice([None, (",", ":")]),
        )
        assert "".join(json_output.json_chunks(given, encoder)) == encoder.encode(given)
    with pytest.raises(InvalidInput, match="sorts an object of over"):
        rendered("[keys] | tojson(sort_keys=True)")


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        *((f"keys | {name}", name) for name in ("dictsort", "sort")),
        *((f"text | {name}", name) for name in ("title", "list", "join", "wordcount")),
        ("text.swapcase()", "swapcase"),
        ("commas.split(',')", "split"),
    ],
)
def test_what_cannot_be_sliced_is_refused_by_name(expression, name):
    with pytest.raises(InvalidInput, match=f"applies {name} to a value of over"):
        rendered(expression)


def test_slices_part_no_occurrence(monkeypatch):
    rng = Random(0)
    for _ in range(5000):
        monkeypatch.setattr(slices, "SLICE_CHARS", size := rng.randint(1, 6))
        text, old = ("".join(rng.choices("aab", k=k)) for k in (rng.randrange(30), rng.randint(1, 4)))
        pieces = list(slices.slices(text, old))
        assert "".join(piece.replace(old, "-") for piece in pieces) == text.replace(old, "-")
        assert all(len(piece) < size + 2 * len(old) for piece in pieces)


def test_escaping_finds_markers_across_its_windows(monkeypatch):
    encoder = ChatEncoder(model("demo"))
    chat = request([user("a<end_of_turn><bos> <<start_of_turn>" * 3)], escape_content=True)
    [expected] = encoder.encode([chat], BARE)
    for size in range(1, 20):
        monkeypatch.setattr(escaper, "WINDOW_BYTES", size)
        assert encoder.encode([chat], BARE)[0].ids == expected.ids


LOOKUP = (
    "{% for result in results %}{% for call in calls %}{% if call.get('id') == result.get('of') %}BODY"
    "{% endif %}{% endfor %};{% endfor %}"
)


@pytest.mark.parametrize(
    "turn",
    ["{{ call.n }}", "{{ loop.index }}", "{{ call.n }}{% break %}", "a{% else %}b", "{% set result = {} %}c"],
)
def test_a_lookup_by_id_finds_what_a_scan_would(turn):
    source, rng = LOOKUP.replace("BODY", turn), Random(0)
    ours = compile_template(parse_template(source))
    plain = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).from_string(source)
    for _ in range(50):
        ids = ["a", "b", "1", 1, None, ["a"]]
        calls = [{"id": rng.choice(ids), "n": n} for n in range(rng.randrange(40))]
        values = {"calls": calls, "results": [{"of": rng.choice([*ids, "z"])} for _ in range(9)]}
        assert render(ours, Chat([]), values, Budget(1 << 20)).decode() == plain.render(values)


def test_gemma_4s_parallel_calls_take_linear_work(monkeypatch):
    encoder, turns = ChatEncoder(model("gemma4")), []
    # Each turn of a loop reads the clock.
    monkeypatch.setattr(SANDBOX, "clock", lambda: turns.append(0) or 0)
    calls = [{"id": str(n), "function": {"name": f"f{n}", "arguments": {}}} for n in range(3000)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "7"} for call in calls]
    prompt = encoder.render(body([user("Go"), assistant("", tool_calls=calls), *results]))
    assert re.findall(r"response:f(\d+)", prompt) == [call["id"] for call in calls]
    assert 3000 < len(turns) < 20 * 3000
