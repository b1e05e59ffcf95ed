"""Builds the two backends for one tokenizer, and compares them."""

import functools
import json
from itertools import product

from tests.tokenizer_files import folder
from tokend.text.backends.interface import view_ids
from tokend.text.backends.kernel import _native
from tokend.text.backends.kernel.backend import KernelBackend
from tokend.text.backends.kernel.config import read_config
from tokend.text.backends.library import LibraryBackend
from tokend.text.loading.sources import read_files
from tokend.text.spec import TOKENIZER, Spec

REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Prepend", "prepend": "▁"}
RESTORE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
BYTE_FALLBACK = {"type": "ByteFallback"}
FUSE = {"type": "Fuse"}
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# Caches that evict and collide all the time, window boundaries every few characters, and the portable scan.
TINY = {"cache_bytes": 512, "merge_window": 3, "chunk_bytes": 16, "simd": 0}
# Every instruction set that this machine runs. The last is the usual one.
SIMD_LEVELS = range(_native.BEST_SIMD + 1)
LESSER_SIMD = {f"simd {simd}": {"simd": simd} for simd in SIMD_LEVELS[:-1]}
PARAMETERS = {"usual": {}, "tiny": TINY} | LESSER_SIMD


def decoders(*steps):
    return {"type": "Sequence", "decoders": list(steps)}


def tokenizer_json(tokens=("▁", "a", "b"), merges=(), added=(), model=None, **sections):
    """A small tokenizer. `added` has (content, names of the flags that are on) for each added token."""
    vocab = list(dict.fromkeys(["<unk>", *tokens, *(t for a, b in merges for t in (a, b, a + b))]))
    every = list(dict.fromkeys([*vocab, *(content for content, _ in added)]))
    flags = ("special", "normalized", "lstrip", "rstrip", "single_word")
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": every.index(content), "content": content} | {flag: flag in on for flag in flags}
            for content, on in added
        ],
        "normalizer": REPLACE,
        "decoder": decoders(RESTORE, BYTE_FALLBACK, FUSE),
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {token: token_id for token_id, token in enumerate(vocab)},
            "merges": list(merges),
        }
        | (model or {}),
    } | sections


def load(tokenizer):
    spec = Spec.parse({TOKENIZER: json.dumps(tokenizer).encode()})
    return spec, LibraryBackend(spec)


@functools.cache
def real(name):
    """The config and the library backend of a real tokenizer."""
    spec = Spec.parse(read_files(str(folder(name))))
    library = LibraryBackend(spec)
    return read_config(spec, library), library


@functools.cache
def _built(name, parameters):
    return KernelBackend(real(name)[0], **PARAMETERS[parameters])


def real_kernel(name, parameters="usual"):
    return _built(name, parameters)


def encode(backend, texts, add=False, split=False, threads=1):
    batch = [text.encode() if isinstance(text, str) else text for text in texts]
    return backend.encode(batch, add_special_tokens=add, split_special_tokens=split, threads=threads)


def assert_same_ids(kernels, reference, texts, threads=1, flags=None):
    """`kernels` may be one, or a list. A text on which `tokenizers` 0.23 panics has no right answer."""
    for add, split in flags or product((False, True), repeat=2):
        expected = encode(reference, texts, add, split)
        for kernel in kernels if isinstance(kernels, list) else [kernels]:
            results = zip(texts, encode(kernel, texts, add, split, threads), expected, strict=True)
            wrong = [
                (text, ours, theirs)
                for text, ours, theirs in results
                if ours != theirs and theirs is not None and repr(ours) != repr(theirs)
            ]
            if wrong:
                text, ours, theirs = min(wrong, key=lambda case: len(case[0]))
                assert _readable(ours, kernel) == _readable(theirs, kernel), (ascii(text[:200]), add, split)


def assert_same_text(kernel, library, sequences):
    for skip in (False, True):
        results = (backend.decode(sequences, skip_special_tokens=skip) for backend in (kernel, library))
        for ids, got, expected in zip(sequences, *results, strict=True):
            assert repr(got) == repr(expected), (view_ids(ids)[:50].tolist(), skip)


def _readable(result, library):
    return [(i, library.token(i)) for i in view_ids(result)] if isinstance(result, bytes) else repr(result)
