"""Text and ids against real `transformers`, which lives in a venv of its own."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.text.prompts.renderers.template.conversations import (
    CHAT_MODELS,
    HARMLESS,
    MARKERS,
    assistant,
    encode,
    generate,
    ids_of,
    parts,
    usable,
    user,
)
from tests.tokenizer_files import edited_copy, folder, model, provided
from tokend.errors import InvalidInput
from tokend.text.loading import load_model
from tokend.text.prompts.chat_encoder import ChatEncoder

# Each exercises a corner of the dialect, or a look-up for which tokend has a short cut.
TEMPLATES = [
    "{{ strftime_now('%Y') | length }}{{ bos_token }}{{ eos_token }}{{ documents }}{{ tools is none }}",
    "{% for m in messages %}\n  {% generation %}\n{{ m.content }}{% endgeneration %}\n{% endfor %}\n",
    "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
    "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ tools | tojson(true) }}",
    "{{ tools | tojson(separators=(',', ':')) }}{{ tools | tojson(indent='\t') }}{{ tools }}",
    "{% for m in messages if m.role %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.last }}{{ loop.length }}"
    "{{ loop.cycle('a', 'b') }}{{ loop.previtem is defined }}{% else %}none{% endfor %}",
    "{% for m in messages %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 }}"
    "{{ loop.first }}{{ loop.last }}{{ loop.length }}{% for k, v in m.items() %}{{ loop.index }}{{ k }}"
    "{% endfor %}{% for n in range(loop.index) %}{{ loop.last }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for m in messages %}{% for x in [] %}{% else %}{{ loop.index }}{% endfor %}{% endfor %}"
    "{% for m in messages %}{% for x in 'ab' if x %}{{ loop.index }}{% endfor %}{{ loop.last }}{% endfor %}"
    "{% for x in absent %}{{ loop.last }}{% else %}none{% endfor %}{% for x in 'ab' %}{{ loop }}{% endfor %}",
    "{% set roles = messages | map(attribute='role') %}{% for r in roles %}{{ loop.index }}{% break %}"
    "{% endfor %}{{ roles | list }}{% for m in messages %}{% generation %}{{ loop.index }}{% endgeneration %}"
    "{% endfor %}",
    "{% macro peek() %}{{ late }}{% endmacro %}{{ peek() }}{% set late = 1 %}{{ peek() }}"
    "{% for m in messages %}{{ seen }}{% if loop.first %}{% set seen = 2 %}{% endif %}{{ seen }}{% endfor %}"
    "{% block b %}{{ late }}{% endblock %}{% set late = 3 %}{{ self.b() }}",
    "{{ 5 | trim }}{{ absent | trim }}{{ 'xax' | trim('x') }}{% filter trim %} a {% endfilter %}"
    "{{ 5 is string }}{{ absent is undefined }}{{ messages is not defined }}{{ ' <' | e | trim }}",
    "{% set loop = {'first': 7} %}{{ loop.first }}{{ loop.last is defined }}",
    "{% set d = tools[0] %}{{ d.items is callable }}{{ d['items'] }}{{ d['keys'] is callable }}{{ d._p }}"
    "{{ d.absent is defined }}{{ d['absent'] }}{{ d.get('z') }}{{ d.get('no', 3) }}{{ d.values() | list }}",
    "{% set ns = namespace(a=1, s='') %}{% for m in messages %}{% set ns.a = ns.a * 3 %}"
    "{% set ns.s = ns.s ~ m.role.upper() %}{% endfor %}{{ ns.a ** 2 }}{{ ns.s }}"
    "{{ ns.b is defined }}{{ ns }}",
    "{% macro show(x, pad='-' * 2) %}{{ pad }}{{ x.content | trim | indent(2, true) }}{% endmacro %}"
    "{% for m in messages %}{{ show(m) | replace('e', 'EE', 1) | center(30) }}{% endfor %}",
    "{{ messages | map(attribute='role') | join(', ') }}{{ messages | join(d='|', attribute='role') }}"
    "{{ '+'.join(messages | map(attribute='role')) }}{{ 'a'.ljust(3) }}{{ '{}{x}'.format(1, x=2) }}",
    "{% set held %}{% for m in messages %}{{ m.content.split(sep=' ')[0] }}{% endfor %}{% endset %}{{ held }}"
    "{% filter upper %}{{ held }}{% endfilter %}{{ dict(a=1) }}{{ dict.fromkeys(['k']) }}{{ [0] * 2 }}",
    "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else loop.depth }}{% endfor %}",
    "{% for m in messages %}{{ m.thinking }}|{{ m.reasoning_content }}|{{ 'name' in m }}{% endfor %}",
    "{{ {'b': 1, 'A': 2, 'a': 3, 'B': 0} | dictsort }}{{ {2: 'a', 1: 'b'} | dictsort }}{{ {} | dictsort }}"
    "{{ {'b': 1, 'C': 0} | dictsort(true) }}{{ {'a': 1, 'b': 0} | dictsort(by='value') }}"
    "{{ 'ßİ' | upper }}{{ 'ßİ' | lower }}{{ [none] | upper }}{{ absent | lower }}{{ '<' | e | upper }}",
    "{% for k in ['z', 'keys', 'absent', 0, '__len__'] %}{{ tools[0][k] is defined }}{% endfor %}"
    "{% macro wrap(a, b=2) %}{{ a }}{{ b }}{{ varargs }}{{ kwargs }}{{ caller() if caller }}{% endmacro %}"
    "{% for m in messages %}{% set x = 1 %}{{ wrap(x, c=3) }}{{ wrap(1, 2, 3) }}{{ namespace({'a': x}) }}"
    "{% call wrap(b=x) %}{{ x }}{% endcall %}{% endfor %}",
    "{% set ns = namespace(found=false) %}{% for i in range(5) %}{% if not ns.found %}{{ i }}"
    "{% set ns.found = i == 2 %}{% endif %}{% endfor %}"
    "{% for i in range(3) %}{% if not ns.found %}{{ i }}{% elif i %}x{% endif %}{% endfor %}"
    "{% for i in range(3) %}{% if not ns.found %}{% else %}{{ i }}{% endif %}{% endfor %}"
    "{% for i in range(3) %}{% if not ns.found %}{{ i }}{% endif %}{% else %}none{% endfor %}",
    "{% for i in range(3) %}{% if loop.last %}{{ i }}{% endif %}{% endfor %}"
    "{% for i in range(3) %}{% if i.real %}{{ i }}{% endif %}{% endfor %}",
    "{% set roles = messages | map(attribute='role') %}{% set ns = namespace(on=false) %}{% for r in roles %}"
    "{% if ns.on %}{{ r }}{% endif %}{% endfor %}{{ roles | list }}",
    "{% set ns = namespace(get=messages[0].get, self=1) %}{{ ns.get('role') }}{{ messages[0].get('absent') }}"
    "{{ ns.self }}{{ ns['self'] }}{{ ns | attr('self') }}{{ ns.__dict__ }}{{ ns.__class__ }}",
    "{{ raise_exception('not today') }}",
    "{{ messages.get('role') }}",
    "{{ messages.append(1) }}",
    "{{ messages[0].update({}) }}",
    "{{ messages[0].__class__.__name__ }}",
    "{{ messages[0].absent.deeper }}",
    "{% set ns = namespace(_hidden=1) %}",
]
TEMPLATE_CHAT = {
    "messages": [user(" one\ntwo three "), assistant("four", reasoning="why", name=None), user("five")],
    "tools": [{"z": "<é", "a": 1, "items": [1.0, 2**70], "_p": "&"}],
}
PARTS_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %}.{% endfor %}"
)
PARTS_CHAT = {"messages": [user(parts("a", "", "b")), assistant(None), user("c")]}


def ask_transformers(jobs):
    script = Path(__file__).with_name("transformers_reference.py")
    python = provided("TOKEND_TEST_REFERENCE_PYTHON")
    done = subprocess.run([python, script], input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def chats_for(name):
    return [generate(name, seed, HARMLESS + MARKERS) for seed in range(200)]


@pytest.fixture(scope="module")
def files_model(tmp_path_factory):
    """Templates in every place at once."""
    target = edited_copy(tmp_path_factory.mktemp("files"), config={"chat_template": "config"})
    (target / "chat_template.jinja").write_text(usable("file"))
    (target / "chat_template.json").write_text('{"chat_template": "processor"}')
    (target / "additional_chat_templates").mkdir()
    (target / "additional_chat_templates/tool_use.jinja").write_text(usable("tools"))
    return target


FILES_CHATS = [{"messages": [user("a")], "tools": tools} for tools in (None, [], [{}])]


@pytest.fixture(scope="module")
def answers(files_model):
    """One process for all, since importing `transformers` takes seconds."""
    dialect = [TEMPLATE_CHAT | {"chat_template": usable(template)} for template in TEMPLATES]
    dialect.append(PARTS_CHAT | {"chat_template": PARTS_TEMPLATE})
    jobs = {
        "dialect": {"folder": str(folder("demo")), "chats": dialect},
        "files": {"folder": str(files_model), "chats": FILES_CHATS},
    }
    for name in CHAT_MODELS:
        try:
            jobs[name] = {"folder": str(folder(name)), "chats": chats_for(name)}
        except pytest.skip.Exception:
            continue
    return ask_transformers(jobs)


def assert_same(encoded, answer, case):
    if "error" in answer:
        assert isinstance(encoded, InvalidInput), (case, answer)
    else:
        assert not isinstance(encoded, InvalidInput), case
        assert encoded.text.decode() == answer["text"], case
        assert ids_of(encoded) == answer["ids"], case


@pytest.mark.parametrize("name", CHAT_MODELS)
def test_generated_conversations(name, answers):
    encoder = ChatEncoder(model(name))
    compared = 0
    for chat, answer in zip(chats_for(name), answers[name], strict=True):
        # `transformers` gives up when a template edits the final message, as Qwen's does around </think>.
        if "final message does not appear" not in answer.get("error", ""):
            assert_same(encode(encoder, **chat), answer, chat)
            compared += "ids" in answer
    assert compared > 180


@pytest.mark.parametrize("index", range(len(TEMPLATES)))
def test_the_template_dialect(index, answers):
    encoder = ChatEncoder(load_model("demo", chat_template=usable(TEMPLATES[index])))
    answer = answers["dialect"][index]
    assert ("error" in answer) == (index >= TEMPLATES.index("{{ raise_exception('not today') }}")), answer
    assert_same(encode(encoder, **TEMPLATE_CHAT), answer, TEMPLATES[index])


def test_a_template_that_takes_parts(answers):
    encoder = ChatEncoder(load_model("demo", chat_template=PARTS_TEMPLATE))
    assert encode(encoder, **PARTS_CHAT).text.decode() == answers["dialect"][-1]["text"] == "(a)()(b)..c."


def test_the_choice_among_template_files(files_model, answers):
    encoder = ChatEncoder(load_model(str(files_model)))
    texts = [encode(encoder, **chat).text.decode() for chat in FILES_CHATS]
    assert texts == [answer["text"] for answer in answers["files"]] == ["file", "tools", "tools"]
