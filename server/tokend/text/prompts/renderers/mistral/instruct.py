"""Lets `mistral_common` check a chat and lay it out, and leaves the encoding of its texts to the backend."""

import base64
import copy
from collections.abc import Sequence
from typing import Any

from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
from mistral_common.tokens.tokenizers import instruct
from mistral_common.tokens.tokenizers.base import TokenizerVersion
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.model_settings_builder import ModelSettingsBuilder
from mistral_common.tokens.tokenizers.tekken import SpecialTokenInfo, Tekkenizer, TokenInfo

from tokend.errors import InvalidInput
from tokend.text.spec import Json, Tekken

# Those that are compared with vLLM.
_LAYOUTS: dict[str, Any] = {
    "v3": instruct.InstructTokenizerV3,
    "v7": instruct.InstructTokenizerV7,
    "v11": instruct.InstructTokenizerV11,
    "v13": instruct.InstructTokenizerV13,
    "v15": instruct.InstructTokenizerV15,
}
_LONGEST_REASON = 300


class _TextCollector(Tekkenizer):
    """Has the control tokens, and no vocabulary. The nth text that it is given gets the one id -n."""

    texts: list[str]

    def encode(self, s: str, bos: bool, eos: bool) -> list[int]:
        assert not bos and not eos
        self.texts.append(s)
        return [-len(self.texts)]

    def decode(self, tokens: list[int], special_token_policy: Any = None) -> str:
        return ""


class Instruct:
    """Thread-safe."""

    def __init__(self, tekken: Tekken, controls: Sequence[str]) -> None:
        """`controls` are in the order of their ids. Raises ValueError for a file that it cannot serve."""
        if tekken.version not in _LAYOUTS:
            raise ValueError(f"its version is {tekken.version}, and tokend knows {', '.join(_LAYOUTS)}")
        self._layout, version = _LAYOUTS[tekken.version], TokenizerVersion(tekken.version)
        given = tekken.model_settings
        settings = None if given is None else ModelSettingsBuilder.model_validate(given)
        self._collector = _TextCollector(
            [TokenInfo(rank=0, token_bytes=base64.b64encode(b"\0").decode(), token_str=None)],
            [SpecialTokenInfo(rank=at, token_str=text, is_control=True) for at, text in enumerate(controls)],
            pattern=".",
            vocab_size=len(controls) + 1,
            num_special_tokens=len(controls),
            version=version,
            model_settings_builder=settings,
        )
        # This looks up each control token that it needs.
        self._layout(self._collector)
        self._validator = get_validator(version, ValidationMode.test)
        self._normalizer = get_normalizer(version, settings)

    def pieces(
        self, messages: list[Json], tools: list[Json] | None, continues: bool, fields: Json
    ) -> list[int | bytes]:
        """Control ids, and the texts between them. `fields` are other ones of the library's request."""
        collector = copy.copy(self._collector)
        collector.texts = []
        tokenizer: Any = MistralTokenizer(self._layout(collector), self._validator, self._normalizer)
        try:
            request = ChatCompletionRequest.from_openai(messages, tools, continues, **fields)
            ids: list[int] = tokenizer.encode_chat_completion(request).tokens
            return [each if each >= 0 else collector.texts[~each].encode() for each in ids]
        except MemoryError:
            raise
        except Exception as error:  # It refuses with assertions and KeyError too, and vLLM passes all on.
            reason = " ".join(str(error)[:_LONGEST_REASON].split())
            raise InvalidInput(
                f"mistral_common refuses this chat ({type(error).__name__}: {reason})"
            ) from None
