import base64
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.backends.kernel.comparisons import (
    LESSER_SIMD,
    assert_same_ids,
    assert_same_text,
    encode,
    real,
    real_kernel,
)
from tests.tokenizer_files import corpus
from tokend.text.backends.byte_level import bytes_to_token
from tokend.text.backends.interface import pack_ids
from tokend.text.backends.kernel.backend import KernelBackend

each_model = pytest.mark.parametrize("name", ["demo", "mistral", "gemma4", "qwen3", "gptoss"])
# Gemma 3 has the merges of Gemma 4, and 6,415 added tokens.
with_gemma3 = pytest.mark.parametrize("name", ["demo", "mistral", "gemma4", "gemma3", "qwen3"])
PLAIN = [(True, False)]
AWKWARD = [
    *" ▁\n\t\r\0<>/a1é語😀\u0301\xa0\u3000\ufeff\U0010ffff",
    *[
        "  ",
        " " * 31,
        "▁▁",
        "> </",
        "<s>",
        "</s>",
        "<bos>",
        "<end_of_turn>",
        "<turn|>",
        "<|turn",
        '<|"|>',
        "<unused1",
        "<0x41>",
        " the",
        "ing",
    ],
]
# The library's versions agree on these. The agreement tests take all the others.
SETTLED = st.characters(codec="utf-8", max_codepoint=0x7FC) | st.characters(
    min_codepoint=0x4E00, max_codepoint=0x9FFF
)
awkward_text = st.lists(st.sampled_from(AWKWARD) | st.text(SETTLED, max_size=4), max_size=25).map("".join)


@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [
        # Gemma 4's post-processor adds no BOS.
        ("gemma4", "Hello world", [9259, 1902]),
        ("gemma4", "", []),
        ("gemma4", "<|turn>user\n", [105, 2364, 107]),
        ("gemma4", "a\n\n\nb", [236746, 109, 236763]),
        ("gemma4", "a> </b", [236746, 107068, 236763]),
        ("gemma4", "a  b   c", [236746, 138, 236763, 139, 236755]),
        ("gemma3", "Hello world", [2, 9259, 1902]),
        ("mistral", "hello", [1, 6312, 28709]),
        ("mistral", " hello", [1, 28705, 6312, 28709]),
        ("mistral", "", [1]),
        ("qwen3", "<|im_start|>user\nHello world", [151644, 872, 198, 9707, 1879]),
    ],
)
def test_known_ids(name, text, ids):
    assert encode(real_kernel(name), [text], add=True) == [pack_ids(ids)]


@each_model
@pytest.mark.parametrize("kind", ["prose", "code", "multilingual"])
def test_corpus(name, kind):
    text, library, kernel = corpus(kind), real(name)[1], real_kernel(name)
    texts = [text[start : start + 50_000] for start in range(0, len(text), 50_000)]
    assert_same_ids(kernel, library, texts, flags=PLAIN)
    assert_same_text(kernel, library, encode(kernel, texts[::8]))
    assert_same_ids(kernel, library, [text[:600_000]], threads=5, flags=PLAIN)
    assert_same_ids([real_kernel(name, simd) for simd in LESSER_SIMD], kernel, texts, flags=PLAIN)


@with_gemma3
@settings(max_examples=150)
@given(texts=st.lists(awkward_text, max_size=6))
def test_awkward_text(name, texts):
    for parameters in ("usual", "tiny"):
        assert_same_ids(real_kernel(name, parameters), real(name)[1], texts, threads=2)


@with_gemma3
def test_every_depth_of_indentation(name):
    texts = [
        f"{before}{' ' * depth}{after}"
        for depth in range(300)
        for before in ("", ">", "▁", "\n")
        for after in ("", "return", "</", "▁x", "語")
    ]
    for parameters in ("usual", "tiny"):
        assert_same_ids(real_kernel(name, parameters), real(name)[1], texts, flags=PLAIN)


@each_model
def test_text_with_few_cuts(name):
    rng = random.Random(0)
    texts = [unit * 30_001 for unit in ("a", " ", "▁", "\n", "ab", "の", "<b>", "-")] + [
        "".join(rng.choices(alphabet, k=30_000))
        for alphabet in ("0123456789", "ACGT", "のはをたしていな日本")
    ]
    texts.append(base64.b64encode(rng.randbytes(30_000)).decode())
    assert_same_ids(real_kernel(name), real(name)[1], [f"x {text} y" for text in texts] + texts, flags=PLAIN)


@with_gemma3
def test_a_piece_with_more_words_and_tokens_than_a_batch(name):
    texts = [unit * count for unit in ("<b>", "<s>", "<b>ab", "<bos>") for count in (255, 256, 257, 700)]
    assert_same_ids(real_kernel(name), real(name)[1], texts)


@each_model
def test_characters_across_the_end_of_a_block(name):
    texts = ["a " * 4080 + "b" * shift + " 日本語😀é    x<turn|></s>\n\ny" for shift in range(40)]
    assert_same_ids(real_kernel(name), real(name)[1], texts)


@with_gemma3
def test_every_id_is_spelled_and_decoded_as_by_the_library(name):
    kernel, library = real_kernel(name), real(name)[1]
    ids = range(library.vocab_size)
    assert list(map(kernel.token, ids)) == list(map(library.token, ids))
    assert [kernel.token(i) for i in (-1, library.vocab_size, 1 << 32)] == [None] * 3
    assert_same_text(kernel, library, [pack_ids(ids), b""])


@each_model
def test_broken_bytes_and_unknown_ids_decode_as_by_the_library(name):
    library, rng = real(name)[1], random.Random(0)
    tokens = [f"<0x{byte:02X}>" for byte in "é€😀 A".encode() + b"\xed\xa0\xc0\xff"] + ["▁", "a"]
    tokens += bytes_to_token("é€😀 A".encode() + b"\xed\xa0\xc0\xff\xe0\xf4\x90")
    ids = [i for i in (*map(library.token_id, tokens), 0, 1, 2) if i is not None] * 20 + [
        library.vocab_size,
        (1 << 32) - 1,
    ]
    sequences = [pack_ids(rng.choices(ids, k=rng.randrange(8))) for _ in range(3000)]
    assert_same_text(real_kernel(name), library, sequences)


@each_model
def test_invalid_utf8_fails_alone_and_names_its_position(name):
    faults = [
        b"\x80",
        b"\xff",
        b"\xff\xff\xff",
        b"\xc3",
        b"\xe2\x96",
        b"\xc0\x80",
        b"\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
    ]
    texts = [
        text
        for before in (b"", b"word", "語 ".encode() * 2047, b"a" * 9000)
        for fault in faults
        for text in (before + fault, before, before + fault + b" and \xfe")
    ]
    for parameters in ("usual", "tiny"):
        assert_same_ids(real_kernel(name, parameters), real(name)[1], texts, threads=3, flags=PLAIN * 2)


@pytest.mark.parametrize("cache_bytes", [512, 1 << 20])
def test_more_threads_than_caches(cache_bytes):
    config, library = real("demo")
    kernel, rng = KernelBackend(config, cache_bytes=cache_bytes, chunk_bytes=2000), random.Random(0)
    texts = ["".join(rng.choices(AWKWARD, k=8000)) for _ in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda i: encode(kernel, [texts[i]], threads=1 + i % 3)[0], range(len(texts)))
        assert list(results) == encode(library, texts)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_encode_in_parallel():
    kernel, text = real_kernel("demo", "tiny"), "Hello, world. " * 100
    expected = encode(kernel, [text], threads=2)
    if (child := os.fork()) == 0:
        try:
            os._exit(encode(kernel, [text], threads=2) != expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_misuse_raises():
    kernel = real_kernel("demo")
    with pytest.raises(TypeError, match="takes bytes"):
        kernel.encode(["text"], add_special_tokens=True, split_special_tokens=False)
    with pytest.raises(ValueError, match="multiple of 4"):
        kernel.decode([b"\1\0\0"], skip_special_tokens=True)
