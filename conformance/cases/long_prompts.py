"""Requests around the length limits, with every option that reaches vLLM's tokenizer."""

import base64
from random import Random

from conformance.cases.values import Case, Json, chance, some, text, weighted

MAX_MODEL_LEN = 2048


def _long_text(random: Random) -> str:
    """From a few ids to several times the limit. A few are what tokend refuses, or may read otherwise."""
    pieces = [text(random) for _ in range(weighted(random, {2: 1, 30: 3, 130: 3, 500: 1}))]
    if chance(random, 0.1):
        pieces.append(random.choice(["x\u0898\u0323", "\ud800", "<|video|>", "<|image|>", " " * 90_000]))
    random.shuffle(pieces)
    return " ".join(pieces)


def _options(random: Random) -> Json:
    limit = random.choice([-1, 0, 1, 2, 50, 700, MAX_MODEL_LEN - 1, MAX_MODEL_LEN, MAX_MODEL_LEN + 1])
    return some(
        random,
        0.4,
        add_special_tokens=chance(random, 0.5),
        truncate_prompt_tokens=limit,
        truncation_side=random.choice(["left", "right"]),
        return_token_offsets=True,
    )


def _image(random: Random) -> Json:
    width, height = random.randint(16, 96), random.randint(16, 96)
    file = f"P6 {width} {height} 255\n".encode() + random.randbytes(3 * width * height)
    url = f"data:image/x-portable-pixmap;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def long_completion(random: Random) -> Case:
    prompt = _long_text(random) if chance(random, 0.8) else [_long_text(random) for _ in range(3)]
    return Case(
        "/v1/completions/render", {"prompt": prompt, **_options(random), **some(random, 0.3, echo=True)}
    )


def long_chat(random: Random) -> Case:
    messages = [{"role": "user", "content": _long_text(random)}]
    return Case("/v1/chat/completions/render", {"messages": messages, **_options(random)})


def long_tokenize(random: Random) -> Case:
    options = some(random, 0.5, add_special_tokens=chance(random, 0.5), return_token_strs=True)
    return Case("/tokenize", {"prompt": _long_text(random), **options})


def long_image_chat(random: Random) -> Case:
    parts = [
        {"type": "text", "text": _long_text(random)},
        *(_image(random) for _ in range(random.randint(1, 2))),
    ]
    random.shuffle(parts)
    body = {"messages": [{"role": "user", "content": parts}], "mm_payload": "none", **_options(random)}
    return Case("/v1/chat/completions/render", body)
