"""Trains the embedded `demo` tokenizer: Gemma's shape at a thousandth of its size.

Run it with `make demo`, which uses `tokenizers` 0.23 because 1.0 has no trainers.
"""

import importlib
import json
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
OUTPUT = HERE.parent / "server" / "tokend" / "demo"

LEARNED_TOKENS = 900
SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
# Added but not special, like Qwen's tool markers and Gemma's runs of white space.
ORDINARY = ["<tool_call>", "</tool_call>", "\n", "\n\n", "\n\n\n", "\t", "\t\t"]


def learn_merges() -> tuple[list[str], list[list[str]]]:
    library = importlib.import_module("tokenizers")
    tokenizer = library.Tokenizer(library.models.BPE())
    # Words keep their leading spaces. "> <" stays whole, so that a token has a space inside, as in Gemma.
    tokenizer.pre_tokenizer = library.pre_tokenizers.Split(
        library.Regex(r">▁</?|▁+(?=▁)|▁?\p{L}+|\p{N}|▁?[^▁\p{L}\p{N}]+"), "isolated"
    )
    lines = (HERE / "demo_corpus.txt").read_text(encoding="utf-8").replace(" ", "▁").splitlines()
    trainer = library.trainers.BpeTrainer(vocab_size=LEARNED_TOKENS, show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def describe_tokenizer() -> dict[str, Any]:
    learned, merges = learn_merges()
    tokens = [*SPECIAL, *ORDINARY, *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    bos = {"SpecialToken": {"id": "<bos>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": vocab[token], "content": token, **flags, "special": token in SPECIAL}
            for token in SPECIAL + ORDINARY
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, bos, second],
            "special_tokens": {"<bos>": {"id": "<bos>", "ids": [vocab["<bos>"]], "tokens": ["<bos>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": "<unk>",
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": True,
            "byte_fallback": True,
            "ignore_merges": False,
            "vocab": vocab,
            "merges": merges,
        },
    }


if __name__ == "__main__":
    (OUTPUT / "tokenizer.json").write_text(
        json.dumps(describe_tokenizer(), ensure_ascii=False) + "\n", "utf-8"
    )
