"""Runs in the reference venv: answers jobs from stdin with the real AutoTokenizer."""

import json
import sys

import transformers
from transformers import AutoTokenizer
from transformers.models.auto import tokenization_auto as auto


def answer(job):
    try:
        tokenizer = AutoTokenizer.from_pretrained(job["folder"])
        ids = [tokenizer.encode(text) for text in job["texts"]]
    except Exception as error:
        return {"error": repr(error)}
    roles = {role: str(token) for role, token in tokenizer.special_tokens_map.items()}
    return {
        "class": type(tokenizer).__name__,
        "ids": ids,
        "decoded": [tokenizer.decode(each, clean_up_tokenization_spaces=False) for each in ids],
        "special_ids": {role: tokenizer.convert_tokens_to_ids(token) for role, token in roles.items()},
        "added": [
            [token_id, t.content, t.special, t.normalized, t.lstrip, t.rstrip, t.single_word]
            for token_id, t in sorted(tokenizer.added_tokens_decoder.items())
        ],
    }


request = json.load(sys.stdin)
json.dump(
    {
        "answers": {name: answer(job) for name, job in request["jobs"].items()},
        "aliases": {name: auto.tokenizer_class_from_name(name).__name__ for name in request["aliases"]},
        "classes": [name for name in dir(transformers) if name.endswith("Tokenizer")],
        "class_of_model_type": dict(auto.TOKENIZER_MAPPING_NAMES),
        "overriding_model_types": list(auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS),
        "generic_hub_ids": auto.MODEL_IDS_TO_TOKENIZERS_BACKEND,
    },
    sys.stdout,
)
