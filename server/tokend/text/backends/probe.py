"""A last check at load: a backend has to answer as the library does, on this very tokenizer."""

import random
from collections.abc import Sequence
from itertools import product

from tokend.text.backends.interface import Backend, Unsupported, pack_ids
from tokend.text.backends.library import LibraryBackend
from tokend.text.spec import AddedToken

_TEXTS = (
    "",
    " ",
    "Hello world",
    "  two spaces first,   three inside and one last ",
    "▁a literal▁▁metaspace ▁",
    "def f(x):\n\tif x != 0:\r\n        return {'a': [1, 2.50e-3]}\n\n\n",
    "<p>a> </b <td>1</td> <0x41> <unk>",
    "naïve cafe\u0301, Straße, Привет, мир! γειά σου, مرحبا, שלום, नमस्ते, สวัสดี",
    "日本語のテキストと中文文本，没有空格。한국어 문장",
    "👩‍👩‍👧 🇯🇵 \U0010ffff\U000e0041\ufffd\ufeff\x00\x7f\x85\xa0\u2028\u3000",
    "It's, they'RE and we'Ll; HTTPServer's camelCase a/b//\n/ 12345.678 ١٢٣ ①½",
    "a" * 301 + " " * 100 + "=" * 99 + "1234567890" * 9,
)
_SAMPLED_TOKENS = 1500
_SAMPLED_ADDED_TOKENS = 100


def disputed_tokens(added: Sequence[AddedToken]) -> list[AddedToken]:
    """Those around which the library may differ from the version that engines run, and the kernel follows."""
    may_be_stripped = any(token.content[:1].isspace() or token.content[:1] == "▁" for token in added)
    return [token for token in added if token.single_word or (token.rstrip and may_be_stripped)]


def check_agreement(backend: Backend, library: LibraryBackend) -> None:
    if backend.vocab_size != library.vocab_size:
        raise Unsupported("it disagrees with the library on the size of the vocabulary")
    rng = random.Random(0)
    added = rng.sample(library.added_tokens, min(len(library.added_tokens), _SAMPLED_ADDED_TOKENS))
    added += [token for token in library.added_tokens if token.special][:_SAMPLED_ADDED_TOKENS]
    ids = rng.choices(range(library.vocab_size), k=_SAMPLED_TOKENS) + [token.id for token in added]
    rng.shuffle(ids)
    if any(backend.token(token_id) != library.token(token_id) for token_id in ids):
        raise Unsupported("it disagrees with the library on the spelling of a token")

    groups = [ids[start : start + 10] for start in range(0, len(ids), 10)]
    texts = [
        *_TEXTS,
        *("".join(library.token(i) or "" for i in group).replace("▁", " ") for group in groups),
        *(token.content.join(["", "a ", " b", "", "\n ", ""]) for token in added),
    ]
    batch = [text.encode() for text in texts]
    sequences = [pack_ids(i for i in group if library.token(i) is not None) for group in groups]
    batch += [
        text for text in library.decode(sequences, skip_special_tokens=False) if isinstance(text, bytes)
    ]
    disputed = [token.content.encode() for token in disputed_tokens(library.added_tokens)]
    batch = [text for text in batch if not any(content in text for content in disputed)]
    # A long text takes other paths.
    batch.append(b" ".join(batch) * 2)
    for add, split in product((False, True), repeat=2):
        expected = library.encode(batch, add_special_tokens=add, split_special_tokens=split)
        if backend.encode(batch, add_special_tokens=add, split_special_tokens=split) != expected:
            raise Unsupported("it disagrees with the library on the ids of a probe text")
    sequences += [packed for packed in expected if isinstance(packed, bytes)]
    for skip in (False, True):
        expected = library.decode(sequences, skip_special_tokens=skip)
        if backend.decode(sequences, skip_special_tokens=skip) != expected:
            raise Unsupported("it disagrees with the library on the text of probe ids")
