"""Requests for Mistral, whose library refuses much: most of the usual ones are first made acceptable."""

import json
from dataclasses import dataclass
from random import Random
from typing import Any

from conformance.cases import any_request, values
from conformance.cases.values import Case, Json, chance, some, text, with_texts

_MARKERS = ["[INST]", "[/INST]</s>", "<s>", "[TOOL_CALLS][ARGS]", "<SPECIAL_30>", "[1.0, 1e400, NaN] ", "7"]
_REASONING_KEYS = ("reasoning", "reasoning_content")
_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]"
)


def later_tekken(version: int) -> Json:
    """The keys that turn a tekken.json of version 3 into a stand-in for a later one, with fewer tokens."""
    tokens = [
        {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(_CONTROLS.split())
    ]
    keys: Json = {"config": {"version": f"v{version}", "default_vocab_size": 8192}, "special_tokens": tokens}
    if version >= 15:
        effort = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        keys["model_settings_builder"] = {"reasoning_effort": effort, "json_schema": {"type": "json_schema"}}
    return keys


@dataclass(frozen=True)
class Requests:
    version: int

    def __call__(self, random: Random) -> Case:
        if chance(random, 0.06):
            return _decoding(random)
        path, body = any_request(random)
        body = with_texts(body, "Hi", lambda: random.choice(["Hi", *_MARKERS]))
        if chance(random, 0.8):
            body = self._acceptable(random, json.loads(json.dumps(body).replace("files.read", "files_read")))
        if chance(random, 0.3):
            body = json.loads(json.dumps(body).replace('"call0', '"call_longer_0'))
        if chance(random, 0.2):
            body |= _output_format(random, path)
        return Case(path, body)

    def _acceptable(self, random: Random, body: Json) -> Json:
        for key in ("chat_template_kwargs", "reasoning_effort", "reasoning", "output_config", "thinking"):
            body.pop(key, None)
        if self.version >= 15 and "messages" in body:
            body |= some(random, 0.3, reasoning_effort="high", output_config={"effort": "high"})
        for key in ("messages", "input"):
            if isinstance(body.get(key), list):
                items = [self._item(item) for item in body[key] if self._is_kept(item)]
                while len(items) > 1 and items[-1].get("role") == "assistant" and chance(random, 0.7):
                    items.pop()
                body[key] = items
        return body

    def _is_kept(self, part: Any) -> bool:
        if not isinstance(part, dict) or part.get("type") in ("refusal", "tool_reference", "agent_message"):
            return False
        return self.version >= 13 or part.get("type") not in ("thinking", "reasoning")

    def _item(self, item: Json) -> Json:
        if self.version < 13:
            item = {key: value for key, value in item.items() if key not in _REASONING_KEYS}
        calls = item.get("tool_calls")
        if isinstance(item.get("output"), list):
            item["output"] = "Done."
        if isinstance(parts := item.get("content"), list):
            item["content"] = parts = list(filter(self._is_kept, parts))
            if any(part.get("type") == "input_text" for part in parts):
                item["content"] = "".join(part.get("text", "") for part in parts)
            calls = calls or [part for part in parts if part.get("type") == "tool_use"]
        if calls and self.version < 7:
            item["content"] = None if "tool_calls" in item else calls
        elif item.get("role") == "assistant" and not (calls or item.get("content")):
            item["content"] = "Yes. "
        return item


def _decoding(random: Random) -> Case:
    if chance(random, 0.5):
        return Case("/tokenize", {"prompt": text(random), "return_token_strs": True})
    return Case(
        "/detokenize", {"tokens": [random.randrange(random.choice([30, 1300, 8000])) for _ in range(9)]}
    )


def _output_format(random: Random, path: str) -> Json:
    schema = {"name": "answer", "schema": values.schema(random)} | some(random, 0.5, strict=True)
    if "/responses/" in path:
        return {
            "text": {"format": random.choice([{"type": "json_schema", **schema}, {"type": "json_object"}])}
        }
    if "/messages/" in path:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema["schema"]}}}
    return {
        "response_format": random.choice([{"type": "json_schema", "json_schema": schema}, {"type": "text"}])
    }
