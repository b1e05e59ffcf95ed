import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.text.prompts.renderers.template.conversations import (
    BARE,
    CHAT_MODELS,
    HARMLESS,
    MARKERS,
    assistant,
    encode,
    generate,
    ids_of,
    uncached,
    user,
)
from tests.tokenizer_files import DEMO, edited_copy, folder, model, reference
from tokend.text.loading import load_model
from tokend.text.prompts.renderers.template import ChatEncoder, HistoryCache
from tokend.text.prompts.renderers.template.history import MAX_SEGMENTS
from tokend.text.tasks import Chat

TURNS = "{% for m in messages %}<t>{{ m.content }}{% endfor %}"
FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PIPELINES = {
    "replace": {},
    "prepend": {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE]}
    },
    "first": {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "first"}},
    "always": {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "always", "split": True}},
    "strip": {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}},
    "lowercase": {"normalizer": {"type": "Lowercase"}},
}
NEIGHBOURS = ["a<", "a<t", "<t>a", "<t", "a<t>", "t>", "><", "> ", " <", "a", "ab", "<t><t>", "<u>"]


def history(turns, size=20):
    return [(assistant if turn % 2 else user)(f"turn {turn} " * size) for turn in range(turns)]


def model_with(target, pipeline, tokens, backend="auto"):
    base = json.loads((DEMO / "tokenizer.json").read_bytes())
    first_id = len(base["model"]["vocab"])
    vocab = base["model"]["vocab"]
    added = [
        {
            "id": vocab.get(content, first_id + index),
            "content": content,
            **dict.fromkeys(FLAGS, False),
            **flags,
        }
        for index, (content, flags) in enumerate(tokens.items())
    ]
    edited_copy(target, tokenizer=PIPELINES[pipeline] | {"added_tokens": base["added_tokens"] + added})
    return load_model(str(target), backend, chat_template=TURNS)


@pytest.mark.parametrize("name", CHAT_MODELS)
def test_cached_ids_are_the_librarys(name):
    # Small enough to evict all the time.
    cache = HistoryCache(20_000)
    encoder, hits = ChatEncoder(model(name), cache), 0
    for seed in range(100):
        messages = generate(name, seed % 30, HARMLESS + MARKERS)["messages"]
        chats = [Chat(messages[: end + 1], return_text=True) for end in range(len(messages))]
        for encoded in encoder.encode(chats[:2], BARE) + encoder.encode(chats, BARE):
            assert (
                ids_of(encoded) == reference(name).encode(encoded.text.decode(), add_special_tokens=False).ids
            )
            assert encoded.cache_hit_bytes + encoded.cache_miss_bytes == len(encoded.text)
            hits += encoded.cache_hit_bytes
        assert 0 < cache.size_bytes <= 20_000
    assert hits > 0


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_cached_ids_are_exact_beside_any_added_tokens(pipeline, tmp_path):
    rng, cached_models = random.Random(pipeline), 0
    for _ in range(40):
        contents = ["<t>", *rng.sample(NEIGHBOURS, rng.randrange(3))]
        tokens = {content: {flag: rng.random() < 0.2 for flag in FLAGS} for content in contents}
        loaded = model_with(tmp_path, pipeline, tokens, rng.choice(["auto", "library"]))
        encoder, hits = ChatEncoder(loaded, HistoryCache(1 << 20)), 0
        words = [*contents, "a", "b", " ", "  ", "\n", "<", ">", "t", "<T>", "the"]
        texts = ["".join(rng.choices(words, k=rng.randrange(4))) for _ in range(12)]
        for _ in range(30):
            encoded = encode(encoder, [user(text) for text in rng.choices(texts, k=4)])
            assert encoded.ids == loaded.encode([encoded.text], BARE)[0].ids, (tokens, encoded.text)
            hits += encoded.cache_hit_bytes
        cached_models += hits > 0
    assert 5 <= cached_models < 40


@pytest.mark.parametrize(
    "tokens",
    [
        {"<t>": {}, "a<": {}},
        {"<t>": {}, "a<t>b": {}},
        {"<t>": {}, "<t>b": {"lstrip": True}},
        {"<t>": {"lstrip": True}},
        {"<t>": {"single_word": True}},
        {"<t>": {"normalized": True}},
    ],
)
def test_a_boundary_that_depends_on_its_neighbours_is_not_used(tokens, tmp_path):
    loaded = model_with(tmp_path, "prepend", tokens)
    encoder = ChatEncoder(loaded, HistoryCache(1 << 20))
    for _ in range(2):
        encoded = encode(encoder, [user("a"), user("b "), user("b")])
        assert (encoded.ids, encoded.cache_hit_bytes) == (loaded.encode([encoded.text], BARE)[0].ids, 0)


def test_a_cached_segment_is_not_used_where_a_longer_token_goes_on(tmp_path):
    loaded = model_with(tmp_path, "replace", {"<t>": {}, "<t>ab": {}})
    encoder = ChatEncoder(loaded, HistoryCache(1 << 20))
    for second in ("a", "ab", "a\n", "a\n\n", "a"):
        encoded = encode(encoder, [user("x"), user(second), user("y")])
        assert encoded.ids == loaded.encode([encoded.text], BARE)[0].ids
    assert encoded.cache_miss_bytes == 0


def test_a_real_prepend_pipeline():
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    encoder = ChatEncoder(load_model(str(folder("mistral")), chat_template=template), HistoryCache(1 << 20))
    for _ in range(2):
        encoded = encode(encoder, [user("hello"), user(" hello"), user("")])
        assert (
            ids_of(encoded)
            == reference("mistral").encode(encoded.text.decode(), add_special_tokens=False).ids
        )
    assert encoded.cache_miss_bytes == 0


@pytest.mark.parametrize("name", CHAT_MODELS)
def test_only_new_and_edited_turns_are_encoded(name):
    encoder, messages = ChatEncoder(model(name), HistoryCache(1 << 20)), history(23)
    encode(encoder, messages[:21])
    turn = len(messages[-1]["content"]) + 50
    assert 0 < encode(encoder, messages).cache_miss_bytes < 2 * turn
    assert 0 < encode(encoder, [user("edited"), *messages[1:]]).cache_miss_bytes < turn
    assert encode(encoder, messages[4:]).cache_miss_bytes == 0


def test_a_cache_of_no_bytes_is_off():
    cache = HistoryCache(0)
    encoder = ChatEncoder(model("demo"), cache)
    for _ in range(2):
        encoded = encode(encoder, history(3))
        assert (encoded.cache_hit_bytes, encoded.cache_miss_bytes, cache.size_bytes) == (0, 0, 0)


def test_models_share_the_bound_but_never_ids(tmp_path):
    cache = HistoryCache(1 << 20)
    sizes = []
    for pipeline in ("replace", "prepend"):
        loaded = model_with(tmp_path, pipeline, {"<t>": {}})
        encoded = encode(ChatEncoder(loaded, cache), history(3))
        assert (encoded.ids, encoded.cache_hit_bytes) == (loaded.encode([encoded.text], BARE)[0].ids, 0)
        sizes.append(cache.size_bytes)
    assert sizes[0] < sizes[1]


def test_what_is_in_use_outlives_what_is_not():
    encoder = ChatEncoder(model("demo"), HistoryCache(20_000))
    encode(encoder, history(5))
    for index in range(100):
        encode(encoder, [user(f"once {index}")])
        assert encode(encoder, history(5)).cache_miss_bytes == 0
    assert encode(encoder, [user("once 0")]).cache_miss_bytes > 0


def test_the_stated_size_covers_the_real_memory():
    cache = HistoryCache(200_000)
    encoder = ChatEncoder(model("demo"), cache)
    encode(encoder, history(2))
    tracemalloc.start()
    try:
        for index in range(150):
            encode(encoder, [user(f"{index} {turn}") for turn in range(20)])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 100_000 < held < cache.size_bytes <= 200_000


def test_text_made_of_boundaries_is_exact_and_bounded():
    cache = HistoryCache(1 << 30)
    messages = [user("".join(f"<start_of_turn>{index}" for index in range(30_000)))]
    assert encode(ChatEncoder(model("demo"), cache), messages).ids == encode(uncached("demo"), messages).ids
    assert cache.size_bytes < 12_000_000


def test_a_resent_prompt_of_one_repeated_boundary_is_bounded():
    cache, prompt = HistoryCache(1 << 20), b"<t>" * 200_000
    for missing in (2, 0):
        lookup = cache.look_up("model", prompt, b"<t>")
        assert b"".join(segment.text for segment in lookup.segments) == prompt
        assert (len(lookup.segments), len(lookup.missing)) == (MAX_SEGMENTS, missing)
        cache.store(lookup)


def test_threads_can_share_a_cache_that_keeps_evicting():
    encoder = ChatEncoder(model("demo"), HistoryCache(15_000))
    conversations = [history(40)[start : start + 9] for start in range(30)]
    expected = [encode(uncached("demo"), messages).ids for messages in conversations]
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda messages: encode(encoder, messages).ids, conversations * 20))
            == expected * 20
        )
