"""Harmony's control tokens, and which models use them."""

from enum import Enum

from tokend.text.model import Model


class Control(Enum):
    START = "<|start|>"
    CHANNEL = "<|channel|>"
    MESSAGE = "<|message|>"
    END = "<|end|>"
    CALL = "<|call|>"


def uses_harmony(model: Model) -> bool:
    """vLLM goes by config.json. Without that file, the vocabulary tells."""
    if model.model_type not in ("gpt_oss", ""):
        return False
    added = {token.content for token in model.added_tokens}
    return all(control.value in added for control in Control)
