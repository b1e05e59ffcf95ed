"""Small tekken.json files."""

import base64
import json
from importlib.util import find_spec

from conformance.cases.mistral import later_tekken
from tests.tokenizer_files import missing
from tokend.text.backends.kernel.patterns import PATTERNS

_WORDS = [b"He", b"ll", b"llo", b"Hello", b" t", b"he", b" the", b"\xc3\xa9"]


def need_mistral_common():
    return find_spec("mistral_common") or missing("mistral_common is not installed")


def tekken_json(words=_WORDS, version=13):
    tokens = [*(bytes([byte]) for byte in range(256)), *words, b"unused"]
    file = later_tekken(version)
    file["config"] |= {
        "pattern": PATTERNS["Tekken"][0]["pattern"]["Regex"],
        "default_num_special_tokens": 100,
        "default_vocab_size": 100 + len(tokens) - 1,
    }
    file["vocab"] = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    return json.dumps(file)


def tekken_folder(path, **options):
    path.mkdir(exist_ok=True)
    (path / "tekken.json").write_text(tekken_json(**options))
    return path
