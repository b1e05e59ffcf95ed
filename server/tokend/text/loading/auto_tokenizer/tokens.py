"""The special and added tokens that `transformers` takes from the side files and the tokenizer class."""

from dataclasses import dataclass
from typing import Any

from tokend.text.loading.auto_tokenizer.classes import CLASSES
from tokend.text.spec import ADDED_TOKENS, SPECIAL_TOKENS, TOKEN_FLAGS, Json, Spec, parse_object

# The files give a token as its text, or as an object with flags.
Token = str | Json

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"


@dataclass(frozen=True)
class Tokens:
    # Special tokens by role, such as {"bos_token": "<s>"}.
    by_role: dict[str, str]
    # The special tokens that have no role.
    extra: list[str]
    # The flags of each added token, in the order in which those outside the vocabulary get ids.
    added: dict[str, Json]


def read_tokens(spec: Spec, class_name: str) -> Tokens:
    tokenizer_class = CLASSES[class_name]
    defaults = tokenizer_class.defaults
    stated = _stated_tokens(spec)
    padding = spec.pipeline.get("padding") or {}
    named, extra = _special_tokens({"pad_token": padding.get("pad_token")} | defaults | stated, class_name)
    listed = _listed_tokens(spec, stated)
    # A class that builds its own pipeline starts without the added tokens of tokenizer.json.
    kept = [] if tokenizer_class.build else spec.added_tokens
    known = {token["content"] for token in (*kept, *listed)}
    by_role = {role: text_of(token) for role, token in named.items()}
    if class_name == "MPNetTokenizer":
        plain = [role for role in _ROLES if isinstance(named.get(role), str)]
        named |= {role: {"content": named[role], "lstrip": role == "mask_token"} for role in plain}
    unlisted: list[Token] = []
    for token in (*named.values(), *extra):
        if text_of(token) not in known and token not in unlisted:
            unlisted.append(token)

    added = {token["content"]: flags_of(token) for token in kept}
    has_role = set(by_role.values())
    for token in (*listed, *unlisted):
        added[text_of(token)] = flags_of(token, special=text_of(token) in has_role)
    # These two classes add their special tokens once more, which resets flags.
    if class_name == "Qwen2Tokenizer":
        added |= {text: flags_of(text) for text in map(text_of, (*named.values(), *extra))}
    elif class_name == "CohereTokenizer":
        as_listed = {token["content"]: token for token in listed}
        for role, token in named.items():
            if role in _ROLES and role in stated:
                named[role] = as_listed.get(text_of(token), token)
        added |= {text_of(token): flags_of(token, special=True) for token in (*named.values(), *extra)}
    added.pop("", None)
    return Tokens(by_role, list(map(text_of, extra)), added)


def text_of(token: Token) -> str:
    return token if isinstance(token, str) else str(token["content"])


def flags_of(token: Token, special: bool = False) -> Json:
    """A token given only as text is special. One that is special is not normalized unless it says so."""
    stated = {"special": True} if isinstance(token, str) else token
    special = special or bool(stated.get("special"))
    flags = {flag: bool(stated.get(flag)) for flag in TOKEN_FLAGS}
    return flags | {"special": special, "normalized": bool(stated.get("normalized", not special))}


def _stated_tokens(spec: Spec) -> Json:
    """The config, under special_tokens_map.json where it predates added_tokens_decoder."""
    config = dict(spec.config)
    if _ADDITIONAL in config and not config.get(_EXTRA):
        config[_EXTRA] = config.pop(_ADDITIONAL)
    # The model's own roles, such as image_token, come last, whatever the older file says.
    own_roles = {key: config.pop(key) for key in list(config) if _is_own_role(key, config[key], str)}
    if isinstance(config.get(_EXTRA), dict):
        own_roles |= config.pop(_EXTRA)
    if "added_tokens_decoder" not in config:
        for key, value in parse_object(spec.files.get(SPECIAL_TOKENS, b"{}"), SPECIAL_TOKENS).items():
            if key != _EXTRA:
                config[key] = _as_special(value)
            elif isinstance(value, dict):
                own_roles |= value
                config.pop(key, None)
            else:
                config[key] = [*(config.get(key) or ()), *map(_as_special, value or ())]
    return {key: value for key, value in config.items() if key not in own_roles} | own_roles


def _as_special(value: Any) -> Any:
    return value | {"special": True} if isinstance(value, dict) else value


def _is_own_role(key: str, value: Any, *kinds: type) -> bool:
    return key.endswith("_token") and key not in _ROLES and isinstance(value, kinds)


def _special_tokens(config: Json, class_name: str) -> tuple[dict[str, Token], list[Token]]:
    """Those with a role, and those without."""
    named = {role: config[role] for role in _ROLES if config.get(role) is not None}
    named |= {key: value for key, value in config.items() if _is_own_role(key, value, str, dict)}
    extra = list(config.get(_EXTRA, config.get(_ADDITIONAL)) or ())
    if class_name == "T5Tokenizer" and _EXTRA not in config and "<extra_id_" not in str(extra):
        extra += [f"<extra_id_{number}>" for number in range(config.get("extra_ids", 100))]
    return named, extra


def _listed_tokens(spec: Spec, stated: Json) -> list[Json]:
    """The added tokens that the files list with ids, in order of id."""
    if "added_tokens_decoder" in stated:
        by_id = {int(key): token for key, token in (stated["added_tokens_decoder"] or {}).items()}
    else:
        named = filter(None, (*map(stated.get, _ROLES), *(stated.get(_EXTRA) or ())))
        # `transformers` has not yet unpacked the config's objects when it looks for these.
        special = {text_of(token) for token in named if isinstance(token, str) or "__type" not in token}
        by_id = {
            token_id: {"content": text, "special": text in special, "normalized": text not in special}
            for text, token_id in parse_object(spec.files.get(ADDED_TOKENS, b"{}"), ADDED_TOKENS).items()
        }
        by_id |= {token["id"]: token for token in spec.added_tokens}
    return [by_id[token_id] for token_id in sorted(by_id)]
