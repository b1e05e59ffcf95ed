from types import SimpleNamespace

import pytest

from tokend.errors import BadField, Unimplemented
from tokend.text.prompts.chat import Chat
from tokend.upstream.stricter_engine import check_chat

TEXT = {"type": "text", "text": "b"}
IMAGE = {"type": "input_image", "image_url": "data:,"}


def outcome(mode, api, message):
    model = SimpleNamespace(model_type="gpt_oss" if mode == "harmony" else "", tokenizer_mode=mode)
    try:
        check_chat(Chat([message], api=api), model)
    except Unimplemented:
        return "forwarded"
    except BadField:
        return "refused"
    return "local"


@pytest.mark.parametrize(
    ("mode", "api", "message", "expected"),
    [
        (None, "chat", {"role": "user", "content": ["a"]}, "refused"),
        (None, "chat", {"role": "user", "content": ["a"], "reasoning": "r"}, "forwarded"),
        ("deepseek_v4", "chat", {"role": "user", "content": ["a", TEXT]}, "local"),
        ("harmony", "chat", {"role": "user", "content": ["a", TEXT]}, "forwarded"),
        ("harmony", "chat", {"role": "tool", "content": ["a", TEXT]}, "local"),
        (None, "responses", {"role": "user", "content": [TEXT, IMAGE]}, "forwarded"),
        (None, "responses", {"role": "user", "content": [TEXT, IMAGE | {"detail": "auto"}]}, "local"),
    ],
)
def test_a_chat_that_vllm_may_refuse_is_not_answered(mode, api, message, expected):
    assert outcome(mode, api, message) == expected
