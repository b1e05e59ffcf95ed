"""Each stage of Gemma's pipeline, through every engine that takes it, against the library."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tokenizer_files import edited_copy, reference
from tests.tokenizer_files import model as real_model
from tokend.text.backends.interface import pack_ids, view_ids
from tokend.text.loading import load_model
from tokend.text.tasks import EncodeOptions

SPACE_TO_METASPACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
RUNS_TO_METASPACE = {"type": "Replace", "pattern": {"Regex": " +"}, "content": "▁"}
PREPEND = {"type": "Prepend", "prepend": "▁"}
METASPACE_TO_SPACE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
METASPACES_TO_SPACE = {"type": "Replace", "pattern": {"Regex": "▁+"}, "content": " "}
BYTES, FUSE = {"type": "ByteFallback"}, {"type": "Fuse"}
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}

TEXTS = st.lists(
    st.sampled_from([" ", "  ", "▁", "the", "a", "\n", "€", "é", "🙂", "👩‍👩‍👧", "文", "<eos>", "\0"])
)
ENGINES = pytest.mark.parametrize("backend", ["auto", "library"])


def build(tmp_path, backend, name="demo", **sections):
    folder = edited_copy(tmp_path, name, tokenizer=sections)
    return load_model(str(folder), backend), tokenizers.Tokenizer.from_file(
        folder / "tokenizer.json"
    ).compile()


def ids_of(*tokens):
    return [reference("demo").token_to_id(token) for token in tokens]


@ENGINES
@pytest.mark.parametrize(
    ("stages", "spelled"),
    [
        ([SPACE_TO_METASPACE], "a▁▁b"),
        ([RUNS_TO_METASPACE], "a▁b"),
        ([PREPEND], "▁a<0x20><0x20>b"),
        ([PREPEND, SPACE_TO_METASPACE], "▁a▁▁b"),
    ],
)
def test_normalizers(tmp_path, backend, stages, spelled):
    model, library = build(tmp_path, backend, normalizer={"type": "Sequence", "normalizers": stages})
    bare = EncodeOptions(add_special_tokens=False, return_tokens=True)
    assert ["".join(result.tokens) for result in model.encode([b"a  b", b""], bare)] == [spelled, ""]

    @given(TEXTS.map("".join))
    @settings(max_examples=60)
    def agrees(text):
        [result] = model.encode([text.encode()], EncodeOptions())
        assert view_ids(result.ids).tolist() == library.encode(text).ids

    agrees()


@ENGINES
@pytest.mark.parametrize(
    ("stages", "text"),
    [
        ([METASPACE_TO_SPACE], " the<0xE2><0x82><0xAC>   a"),
        ([METASPACES_TO_SPACE], " the<0xE2><0x82><0xAC>  a"),
        ([BYTES], "▁the€▁▁▁a"),
        ([FUSE], "▁the<0xE2><0x82><0xAC>▁▁▁a"),
        ([METASPACE_TO_SPACE, BYTES, FUSE], " the€   a"),
        ([METASPACE_TO_SPACE, BYTES, FUSE, STRIP], "the€   a"),
        ([METASPACE_TO_SPACE, BYTES, STRIP, FUSE], "the€ a"),
    ],
)
def test_decoders(tmp_path, backend, stages, text):
    model, library = build(tmp_path, backend, decoder={"type": "Sequence", "decoders": stages})
    example = pack_ids(ids_of("▁the", "<0xE2>", "<0x82>", "<0xAC>", "▁▁", "▁a"))
    assert model.decode([example, b""], True) == [text.encode(), b""]

    awkward = ids_of("▁", "▁▁", "▁the", "<eos>", "\n", *(f"<0x{byte:02X}>" for byte in "€🙂 ".encode()))

    @given(st.lists(st.sampled_from(awkward) | st.integers(0, model.backend.vocab_size - 1)), st.booleans())
    @settings(max_examples=60)
    def agrees(ids, skip):
        assert model.decode([pack_ids(ids)], skip) == [library.decode(ids, skip).encode()]

    agrees()


@ENGINES
def test_an_invalid_run_gives_one_replacement_a_byte(tmp_path, backend):
    model, _ = build(tmp_path, backend)
    run = pack_ids(ids_of("a", "<0xC2>", "<0xA0>", "<0xC2>", "b"))
    assert model.decode([run], True) == ["a\ufffd\ufffd\ufffdb".encode()]


@ENGINES
def test_gemma4_adds_no_bos_and_strips_no_space(backend):
    gemma4 = real_model("gemma4", backend)
    assert (gemma4.prefix_ids, gemma4.special_ids["bos_token"], gemma4.warnings) == ((), 2, ())
    for text in [" Hello 🙂 𠜎\u0378", "  two", "", " ", "\n x"]:
        [encoded] = gemma4.encode([text.encode()], EncodeOptions())
        assert view_ids(encoded.ids).tolist() == reference("gemma4").encode(text).ids
        assert gemma4.decode([encoded.ids], False) == [text.encode()]
    for limit, side, ids in [(0, "left", []), (1, "left", [1902]), (1, "right", [9259])]:
        [cut] = gemma4.encode([b"Hello world"], EncodeOptions(max_tokens=limit, truncation_side=side))
        assert (view_ids(cut.ids).tolist(), cut.truncated) == (ids, True)
