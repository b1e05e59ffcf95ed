"""Learns an engine's settings: from its fingerprint and its models, and the rest from small requests."""

import re
from datetime import date
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from tokend.errors import EngineUnavailable
from tokend.text.prompts.chat import function_tool
from tokend.text.prompts.sampling.grammars import GRAMMARS, harmony_format, tool_grammar
from tokend.text.prompts.sampling.reply_settings import NEUTRAL, ParserEffects, ReplySettings, ToolUse
from tokend.text.spec import Json
from tokend.upstream.engine_settings import EngineSettings
from tokend.upstream.paths import FINGERPRINT, RENDER

if TYPE_CHECKING:
    from tokend.upstream.engine_client import EngineClient

_CHAT: Json = {"messages": [{"role": "user", "content": "Hi"}]}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
_TOOLS = [function_tool("f", "F.", _SCHEMA), function_tool("g", "G.", _SCHEMA)]
_STRICT_TOOLS = [function_tool("f", "F.", _SCHEMA, strict=True), _TOOLS[1]]
_CONSTRAINED: list[Json] = [
    {"tools": _STRICT_TOOLS, "tool_choice": "auto"},
    {"tools": _TOOLS, "tool_choice": "auto", "parallel_tool_calls": False},
    {"tools": _TOOLS, "tool_choice": "required"},
    {"tools": _STRICT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
]
_JSON_OUTPUT = {"response_format": {"type": "json_object"}}
# All that a parser may set if tokend is to reproduce it.
_SWITCHES = ("skip_special_tokens", "spaces_between_special_tokens")
_EFFORTS = ("low", "medium", "high", "xhigh", "max")


class _Card(Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Cards(Struct):
    data: list[_Card]


class _Manifest(Struct):
    schema: int
    files: dict[str, str | None]
    flags: Json


class _Fingerprint(Struct):
    render_fingerprint: str
    manifest: _Manifest


class _Rendered(Struct):
    token_ids: list[int]
    sampling_params: Json
    reasoning_parser_kwargs: Json | None = None


class _Text(Struct):
    prompt: str


class Prober:
    """Every method raises EngineUnavailable."""

    def __init__(self, client: "EngineClient") -> None:
        self._client = client

    async def signature(self) -> object:
        """A few requests' worth, which changes with nearly any setting."""
        chats = [await self._chat(extra) for extra in ({}, {"tools": _TOOLS})]
        return await self._models(), await self._ask(FINGERPRINT, None, _Fingerprint), chats, date.today()

    async def settings(self) -> EngineSettings:
        cards = await self._models()
        base = next((card for card in cards if card.parent is None), cards[0])
        names = tuple(dict.fromkeys(card.id for card in (base, *cards)))
        fingerprint = await self._ask(FINGERPRINT, None, _Fingerprint)
        if fingerprint is None or fingerprint.manifest.schema != 1 or not base.max_model_len:
            return EngineSettings(names, base.root or base.id, base.max_model_len)
        found = re.search(r";renderer=([^;]+)", fingerprint.render_fingerprint)
        renderer, plain = found[1] if found else "", await self._chat({})
        parser = fingerprint.manifest.flags.get("reasoning_parser")
        if not parser and plain and plain.reasoning_parser_kwargs is not None:
            parser = "openai_gptoss" if renderer == "harmony" else "the model's own"
        defaults, most_tokens = await self._defaults(plain, base.max_model_len)
        return EngineSettings(
            names,
            base.root or base.id,
            base.max_model_len,
            msgspec.to_builtins(fingerprint.manifest),
            renderer,
            ReplySettings(defaults, await self._effects(base.id), parser, most_tokens),
            await self._date(plain) if plain and renderer == "harmony" else None,
            takes_mm_kwargs=await self._chat({"media_io_kwargs": {"image": {}}}) is not None,
            derives_lowest_effort=await self._derives_lowest_effort(base.id),
        )

    async def _ask(self, path: str, body: Json | None, kind: Any) -> Any:
        """None if it is refused, or if the reply is not what vLLM's would be."""
        reply = await self._client.call(path, None if body is None else msgspec.json.encode(body))
        if reply.status in (408, 429, 502, 503, 504):
            raise EngineUnavailable(f"the engine answers {path} with {reply.status}")
        try:
            return msgspec.json.decode(reply.body, type=kind) if reply.status == 200 else None
        except msgspec.DecodeError:
            return None

    async def _models(self) -> list[_Card]:
        cards: _Cards | None = await self._ask("/v1/models", None, _Cards)
        if not cards or not cards.data:
            raise EngineUnavailable("the engine's URL lists no model at /v1/models; check --upstream")
        return cards.data

    async def _chat(self, fields: Json, api: str = "chat") -> _Rendered | None:
        rendered: _Rendered | None = await self._ask(RENDER[api], _CHAT | fields, _Rendered)
        return rendered

    async def _completion(self, fields: Json) -> _Rendered | None:
        rendered = await self._ask(RENDER["completions"], {"prompt": "Hi"} | fields, list[_Rendered])
        return rendered[0] if rendered else None

    async def _defaults(self, chat: _Rendered | None, length: int) -> tuple[Json | None, int | None]:
        """Read from plain prompts, which no parser sees. A temperature of 0 would hide the others."""
        plain, warm = (
            await self._completion({}),
            await self._completion({"temperature": 1, "max_tokens": length}),
        )
        if not (plain and warm):
            return None, None
        params = warm.sampling_params | {"temperature": plain.sampling_params.get("temperature", 1.0)}
        defaults = {
            name: params[name] for name in NEUTRAL if params.get(name, NEUTRAL[name]) != NEUTRAL[name]
        }

        def limit_of(rendered: _Rendered | None) -> int | None:
            limit: int | None = rendered.sampling_params.get("max_tokens") if rendered else None
            return limit if rendered and limit and limit < length - len(rendered.token_ids) else None

        return defaults | ({"max_tokens": limit} if (limit := limit_of(chat)) else {}), limit_of(warm)

    async def _effects(self, model: str) -> ParserEffects:
        """Each is how a chat's parameters differ from a plain prompt's."""
        fixed: Json = {"max_tokens": 1, "skip_special_tokens": True}
        base, formatted = await self._completion(fixed), await self._completion(fixed | _JSON_OUTPUT)
        if not (base and formatted):
            return ParserEffects()

        async def changes(fields: Json, api: str = "chat", against: _Rendered = base) -> Json | None:
            if (rendered := await self._chat(fixed | fields, api)) is None:
                return None
            before, after = against.sampling_params, rendered.sampling_params
            return {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}

        found: dict[ToolUse, Json | None] = {
            "none": await changes({}),
            "unset": await changes({"model": model}, "messages"),
            "declined": await changes({"tools": _TOOLS, "tool_choice": "none"}),
            "auto": await changes({"tools": _TOOLS}),
        }

        async def tag(fields: Json, usual: Json | None, against: _Rendered = base) -> str | None:
            """The structural tag that it gets, or "". None if it changes in any other way than usual."""
            if (changed := await changes(fields, against=against)) is None:
                return None
            outputs = changed.pop("structured_outputs", {"structural_tag": ""}) or {}
            return outputs.get("structural_tag") if changed == usual else None

        wrapped = {
            await tag(_JSON_OUTPUT, found["none"], formatted),
            await tag(_JSON_OUTPUT | {"tools": _TOOLS}, found["auto"], formatted),
        }
        in_harmony = wrapped == {harmony_format({"json_object": True})}
        tags = [await tag(fields, found["auto"]) for fields in _CONSTRAINED]
        grammar = next((name for name in GRAMMARS if tags == _constrained_tags(name)), None)
        if grammar or set(tags) == {""}:
            found["constrained"] = found["auto"]
        overrides = {
            use: changed
            for use, changed in found.items()
            if changed is not None and changed.keys() <= {*_SWITCHES}
        }
        return ParserEffects(
            overrides, "kept" if wrapped == {""} else "harmony" if in_harmony else None, grammar
        )

    async def _date(self, chat: _Rendered) -> str | None:
        text: _Text | None = await self._ask("/detokenize", {"tokens": chat.token_ids}, _Text)
        found = text and re.search(r"Current date: (.+)", text.prompt)
        return found[1] if found and found[1] != date.today().isoformat() else None

    async def _derives_lowest_effort(self, model: str) -> bool:
        """By itself it takes "none" where that gives a prompt of its own, and otherwise "low"."""

        async def ids(fields: Json, api: str = "chat") -> list[int] | None:
            rendered = await self._chat(fields, api)
            return rendered.token_ids if rendered else None

        none, *others = [await ids({"reasoning_effort": effort}) for effort in ("none", *_EFFORTS)]
        disabled = await ids({"model": model, "max_tokens": 1, "thinking": {"type": "disabled"}}, "messages")
        return disabled == (others[0] if none in (None, *others) else none)


def _constrained_tags(grammar: str) -> list[str | None]:
    return [
        tool_grammar(grammar, each["tools"], each["tool_choice"], "parallel_tool_calls" in each)
        for each in _CONSTRAINED
    ]
