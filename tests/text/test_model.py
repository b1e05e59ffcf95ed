from unittest import mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tokenizer_files import EVERY_FAMILY, folder, model, reference
from tokend.errors import InvalidInput
from tokend.text.backends.interface import pack_ids, view_ids
from tokend.text.loading.load import load_model
from tokend.text.model import Model
from tokend.text.tasks import EncodeOptions

FRAGMENTS = st.sampled_from(
    [" ", "\n", "Hello", " world", "<eos>", "</s>", "[SEP]", "<|endoftext|>", "e\u0301"]
)
TEXTS = st.lists(FRAGMENTS | st.text(max_size=6), max_size=12).map("".join)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_every_family_agrees_with_the_library(name):
    ours, library = load_model(str(folder(name)), like_transformers=False), reference(name)

    @given(
        TEXTS, st.booleans(), st.booleans(), st.none() | st.integers(3, 9), st.sampled_from(["left", "right"])
    )
    @settings(max_examples=100)
    def agrees(text, add, split, limit, side):
        flags = {"add_special_tokens": add, "encode_special_tokens": split}
        truncation = tokenizers.Truncation(limit, direction=side) if limit else None
        expected = library.encode(text, truncation=truncation, **flags).ids
        [result] = ours.encode([text.encode()], EncodeOptions(add, split, limit, side, return_tokens=True))
        assert view_ids(result.ids).tolist() == expected
        assert result.count == len(expected)
        assert result.truncated == (len(expected) < len(library.encode(text, **flags)))
        assert result.tokens == library.decode_tokens(expected)
        assert ours.decode([result.ids], add) == [library.decode(expected, add).encode()]

    agrees()


def test_truncation_never_drops_the_added_specials():
    [result] = model("demo").encode([b"Hello world"], EncodeOptions(max_tokens=1))
    assert (view_ids(result.ids).tolist(), result.truncated) == ([2], True)
    [error] = model("demo").encode([b"Hello world"], EncodeOptions(max_tokens=0))
    assert "adds 1 special tokens" in str(error)


@pytest.mark.parametrize(("side", "kept"), [("left", slice(-2, None)), ("right", slice(2))])
@pytest.mark.parametrize("name", ["demo", "gemma4"])
def test_a_slice_spares_nothing(name, side, kept):
    options = {"return_tokens": True, "offsets": "bytes"}
    [whole] = model(name).encode([b"one, two, three"], EncodeOptions(**options))
    options |= {"max_tokens": 2, "truncation_side": side, "truncation": "slice"}
    [cut] = model(name).encode([b"one, two, three"], EncodeOptions(**options))
    assert (cut.count, cut.truncated, cut.tokens) == (2, True, whole.tokens[kept])
    assert view_ids(cut.ids) == view_ids(whole.ids)[kept]
    assert memoryview(cut.offsets).cast("Q") == memoryview(whole.offsets).cast("Q")[kept]


@pytest.mark.parametrize("field", [f for f in EncodeOptions.__struct_fields__ if "special_tokens" not in f])
def test_no_option_can_take_the_fast_path(field):
    with mock.patch.object(Model, "apply_options", return_value="applied"):
        assert model("demo").encode([b"a"], EncodeOptions(**{field: "set"})) == ["applied"]


@pytest.mark.parametrize("backend", ["auto", "library"])
def test_a_bad_item_fails_alone(backend):
    demo = model("demo", backend)
    before, error, after = demo.encode([b"a", b"ok\xed\xa0\x80", b"b"], EncodeOptions())
    assert isinstance(error, InvalidInput) and "UTF-8 at byte 2" in str(error)
    first, error, last = demo.decode([before.ids, pack_ids([5, demo.backend.vocab_size]), after.ids], True)
    assert (first, last) == (b"a", b"b")
    assert f"id {demo.backend.vocab_size} at position 1" in str(error)
