"""Every length is checked by encoding the prompt again with the library itself."""

import functools
import itertools
import re
import statistics
import unicodedata

import pytest

from tests.text.prompts.renderers.template.conversations import body
from tests.tokenizer_files import EVERY_FAMILY, corpus, edited_copy, model, reference
from tokend.errors import StartupError
from tokend.text.loading import load_model
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.synth import Generator, Plan, read_corpus

CHAT_FAMILIES = ["demo", "gemma4", "gemma3", "qwen3", "smollm2"]
CORPORA = {
    "japanese": "朝の港では漁船が静かに戻り、市場の人々が魚を並べ始める。本屋には地図と古い写真がある。"
    "山の上から見ると、川は銀色の糸のように町を通って海へ流れていく。子どもたちは学校の帰りに公園で遊ぶ。",
    "chinese": "清晨的市场里人们买菜聊天，老师在教室里讲中国的历史和文学。山上的小村子有一条河，水很清，"
    "孩子们放学以后在河边玩。南方的春天花开得早，北方的风还很大。明年我们一家三口要去上海看外公。"
    "火车穿过田野和隧道，窗外的天色慢慢暗下来，远处亮起了几盏灯。",
    "thai": "ตอนเช้าชาวประมงนำปลาไปขายที่ตลาด เด็กนักเรียนเดินผ่านสะพานไม้ไปโรงเรียน "
    "ฝนตกหนักทั้งคืนจนถนนหน้าบ้านกลายเป็นคลอง คุณยายทำขนมและเล่านิทานให้หลานฟังทุกวันอาทิตย์ " * 3,
}


def generate(name, text=None, **plan):
    return list(Generator(model(name), Plan(**plan), text))


@functools.cache
def renderer(name):
    return ChatEncoder(model(name))


def ids_of(name, prompt):
    if prompt.messages is None:
        return tuple(reference(name).encode(prompt.prompt).ids)
    text = renderer(name).render(body(prompt.messages))
    return tuple(reference(name).encode(text, add_special_tokens=False).ids)


def exact_ids(name, prompts):
    encoded = [ids_of(name, prompt) for prompt in prompts]
    assert [len(ids) for ids in encoded] == [prompt.prompt_tokens for prompt in prompts]
    return encoded


@pytest.mark.parametrize("name", EVERY_FAMILY)
@pytest.mark.parametrize("tokens", [3, 4, 17, 300])
def test_lengths_are_exact_and_first_tokens_are_the_corpus_own(name, tokens):
    encoded = exact_ids(name, generate(name, count=40, tokens=tokens))
    assert [len(ids) for ids in encoded] == [tokens] * 40
    firsts = {ids[len(model(name).prefix_ids)] for ids in encoded}
    assert len(firsts) == 40
    assert firsts <= set(reference(name).encode(read_corpus()).ids)


@pytest.mark.parametrize("name", [name for name in EVERY_FAMILY if name != "t5"])
@pytest.mark.parametrize("language", CORPORA)
def test_other_scripts_get_exact_lengths_and_no_foreign_start(name, language):
    if (name, language) == ("bert", "thai"):
        with pytest.raises(StartupError, match="a language that the tokenizer knows"):
            generate(name, CORPORA[language][:150], count=1, tokens=40)
        return
    prompts = generate(name, CORPORA[language], count=150, tokens=40, stdev=9)
    assert len({ids[:16] for ids in exact_ids(name, prompts)}) == 150
    # BERT's tokens have lost their accents.
    letters = set(CORPORA[language] + unicodedata.normalize("NFD", CORPORA[language]))
    assert {prompt.prompt.strip()[0] for prompt in prompts} <= letters


@pytest.mark.parametrize("name", ["gemma4", "gpt2", "bert", "t5"])
@pytest.mark.parametrize("kind", ["code", "multilingual"])
def test_real_text_gets_exact_lengths(name, kind):
    text = corpus(kind)
    exact_ids(name, generate(name, text[len(text) // 2 :][:60_000], count=40, tokens=200, stdev=150))


@pytest.mark.parametrize("name", ["gemma4", "qwen3"])
def test_a_long_prompt_takes_few_encodes(name, monkeypatch):
    generator = Generator(model(name), Plan(count=2, tokens=100_000))
    calls, encode = [], generator._format.encode
    monkeypatch.setattr(generator._format, "encode", lambda messages: calls.append(1) or encode(messages))
    assert [len(ids_of(name, prompt)) for prompt in generator] == [100_000] * 2
    assert len(calls) <= 20


@pytest.mark.parametrize("name", ["gemma4", "gemma3", "mistral", "bert"])
def test_more_prompts_than_words_still_start_differently(name):
    encoded = exact_ids(name, generate(name, count=3000, tokens=5))
    first = len(model(name).prefix_ids)
    assert len({ids[: first + 2] for ids in encoded}) == 3000
    assert 1000 < len({ids[first] for ids in encoded}) < 3000


def test_a_tiny_vocabulary_uses_as_many_words_as_it_takes():
    text = " ".join("abcdefghijklmnop" * 5)
    assert len(set(exact_ids("gpt2", generate("gpt2", text, count=16**3, tokens=3)))) == 16**3
    with pytest.raises(StartupError, match="make it 4 or more"):
        generate("gpt2", text, count=16**3 + 1, tokens=3)


def test_lengths_follow_the_distribution():
    free = [len(ids) for ids in exact_ids("demo", generate("demo", count=500, tokens=100, stdev=20))]
    assert statistics.mean(free) == pytest.approx(100, abs=3)
    assert statistics.stdev(free) == pytest.approx(20, abs=2)
    bounded = generate("demo", count=100, tokens=100, stdev=20, min_tokens=90, max_tokens=105)
    lengths = [len(ids) for ids in exact_ids("demo", bounded)]
    assert (min(lengths), max(lengths)) == (90, 105)


@pytest.mark.parametrize(
    ("name", "chat"), [*((name, False) for name in EVERY_FAMILY), *((name, True) for name in CHAT_FAMILIES)]
)
def test_prefixes_are_shared_for_exactly_their_length(name, chat):
    prompts = generate(name, count=12, tokens=160, prefixes=3, prefix_tokens=100, chat=chat)
    encoded = exact_ids(name, prompts)
    assert len({(prompt.prefix_index, ids[:100]) for prompt, ids in zip(prompts, encoded, strict=True)}) == 3
    assert len({ids[:100] for ids in encoded}) == 3
    assert len({ids[:101] for ids in encoded}) == 12


@pytest.mark.parametrize("name", CHAT_FAMILIES)
def test_chats_are_exact_and_their_first_blocks_differ(name):
    generator = Generator(model(name), Plan(count=30, tokens=120, chat=True))
    prompts = list(generator)
    encoded = exact_ids(name, prompts)
    assert {len(ids) for ids in encoded} == {120}
    assert len({ids[:16] for ids in encoded}) == 30
    assert not generator.warnings
    for prompt in prompts:
        assert [m["content"] for m in prompt.messages] == [
            *filter(None, [prompt.system_prompt]),
            prompt.prompt,
        ]


@pytest.mark.parametrize("name", CHAT_FAMILIES)
def test_each_turn_extends_its_conversation_by_an_exact_length(name):
    prompts = generate(name, count=3, tokens=120, turns=4, turn_tokens=51)
    assert [len(ids) for ids in exact_ids(name, prompts)] == [120, 171, 222, 273] * 3
    assert [(p.conversation_index, p.turn_index) for p in prompts] == [
        (c, t) for c in range(3) for t in range(4)
    ]
    for earlier, later in itertools.pairwise(prompts[:4]):
        assert later.messages[:-2] == earlier.messages
        assert [message["role"] for message in later.messages[-2:]] == ["assistant", "user"]


@pytest.mark.parametrize("name", CHAT_FAMILIES)
def test_the_least_lengths_that_errors_name_do_work(name):
    plan = {"count": 20, "tokens": 1, "prefixes": 2, "prefix_tokens": 1, "turns": 3, "turn_tokens": 1}
    for field in ("prefix_tokens", "tokens", "turn_tokens"):
        with pytest.raises(StartupError, match=f"--{field.replace('_', '-')} is 1, ") as error:
            generate(name, **plan)
        plan[field] = int(re.search(r"make it (\d+)", str(error.value))[1])
    exact_ids(name, generate(name, **plan))


def test_the_seed_decides_everything():
    plan = {"count": 9, "tokens": 60, "stdev": 5, "prefixes": 2, "prefix_tokens": 20}
    generator = Generator(model("demo"), Plan(**plan, seed=1))
    assert list(generator) == list(generator) == generate("demo", **plan, seed=1)
    assert not {p.prompt[:40] for p in generator} & {p.prompt[:40] for p in generate("demo", **plan, seed=-1)}


def test_special_tokens_in_a_corpus_stay_out_of_prompts():
    text = read_corpus().replace(". ", ".<eos>")
    eos = model("demo").special_ids["eos_token"]
    assert not any(eos in ids for ids in exact_ids("demo", generate("demo", text, count=9, tokens=200)))


def test_a_template_that_fills_the_first_block_gets_a_warning(tmp_path):
    template = "Always the same opening. " * 9 + "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    (edited_copy(tmp_path) / "chat_template.jinja").write_text(template)
    [warning] = Generator(load_model(str(tmp_path)), Plan(count=2, tokens=200, chat=True)).warnings
    assert "blocks cannot all differ" in warning


def test_a_prompt_longer_than_the_context_gets_a_warning():
    [warning] = Generator(model("bert"), Plan(count=1, tokens=513)).warnings
    assert "context of 512" in warning


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "empty"), (" \r\n\n", "empty"), ("Hello world.", "too small"), ("ha " * 500, "more varied")],
)
def test_a_corpus_with_too_little_in_it_is_refused(text, message):
    with pytest.raises(StartupError, match=message):
        generate("demo", text, count=1, tokens=10)


def test_a_corpus_that_the_tokenizer_cannot_spell_is_refused():
    with pytest.raises(StartupError, match="tokenizer knows"):
        generate("t5", CORPORA["chinese"] * 50, count=1, tokens=10)


def test_chat_needs_a_template_that_shows_the_message(tmp_path):
    with pytest.raises(StartupError, match="no chat template; drop --chat"):
        generate("gpt2", count=1, tokens=50, chat=True)
    (edited_copy(tmp_path) / "chat_template.jinja").write_text("nothing")
    with pytest.raises(StartupError, match="leaves out"):
        Generator(load_model(str(tmp_path)), Plan(count=1, tokens=50, chat=True))


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"count": 0}, "--count must be at least 1"),
        ({"tokens": 1}, "--tokens is 1, .* make it 2 or more"),
        ({"tokens": 10**9}, "at most"),
        ({"stdev": float("nan")}, "--stdev must"),
        ({"max_tokens": 60}, "give --stdev too"),
        ({"stdev": 1, "min_tokens": 51}, "must lie between"),
        ({"stdev": 1, "min_tokens": 1}, "--min-tokens is 1"),
        ({"prefixes": 2}, "go together"),
        ({"prefixes": 2, "prefix_tokens": 50}, "no room for the shared prefix"),
        ({"turn_tokens": 9}, "needs --turns"),
    ],
)
def test_an_impossible_plan_is_refused_before_any_prompt(plan, message):
    with pytest.raises(StartupError, match=message):
        Generator(model("demo"), Plan(**{"count": 3, "tokens": 50} | plan))
