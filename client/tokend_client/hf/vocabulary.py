"""The half of a tokenizer that is answered locally: its settings, special tokens and look-ups."""

import contextlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokend_client.client import Client
from tokend_client.hf.base import TokenizerBase, unsupported
from tokend_client.hf.batches import NO_LIMIT
from tokend_client.vocabulary import fetch_attributes, fetch_tokens

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# In `transformers`, setting one changes the pipeline or the template, which here are the server's.
_SERVER_SETTINGS = ("add_bos_token", "add_eos_token", "chat_template")


class RemoteVocabulary(TokenizerBase):
    """The vocabulary is fetched when first needed, and kept."""

    _client: Client

    def __init__(self) -> None:
        self._stated = stated = fetch_attributes(self._client)
        self._by_role: dict[str, str | None] = dict.fromkeys(_ROLES) | stated.get("special_tokens_map", {})
        self.extra_special_tokens: list[str] = list(stated.get("extra_special_tokens", ()))
        self.model_max_length: int = stated["model_max_length"] or NO_LIMIT
        self.model_input_names: list[str] = stated["model_input_names"]
        self.padding_side: str = stated["padding_side"]
        self.truncation_side: str = stated["truncation_side"]
        self.split_special_tokens: bool = stated["split_special_tokens"]
        self.sanitize_control_tokens: bool = stated["sanitize_control_tokens"]
        self.clean_up_tokenization_spaces: bool = stated["clean_up_tokenization_spaces"]
        self.response_template: Any = stated["response_template"]

    def __getattr__(self, name: str) -> Any:
        """`pad_token`, `pad_token_id` and their like."""
        by_role, role = vars(self).get("_by_role", {}), name.removesuffix("_id")
        if role not in by_role:
            raise AttributeError(f"RemoteTokenizer does not support {name}; use a local tokenizer for that")
        token = by_role[role]
        return token if token is None or name == role else self.convert_tokens_to_ids(token)

    def __setattr__(self, name: str, value: Any) -> None:
        role = name.removesuffix("_id")
        if name in _SERVER_SETTINGS:
            raise unsupported(f"setting {name}", "change it on the server")
        if role not in vars(self).get("_by_role", {}):
            object.__setattr__(self, name, value)
        elif value is None:
            self._by_role[role] = None
        else:
            self._by_role[role] = str(value) if name == role else self.convert_ids_to_tokens(value)

    def __len__(self) -> int:
        return len(self._ids)

    def __bool__(self) -> bool:
        return True

    @property
    def vocab_size(self) -> int:
        """Without the added tokens."""
        return int(self._stated["vocab_size"])

    @property
    def pad_token_type_id(self) -> int:
        return 0

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        templates: dict[str, str] = self._stated["chat_templates"]
        return templates["default"] if templates.keys() == {"default"} else dict(templates) or None

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return {role: token for role, token in self._by_role.items() if token is not None}

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self.extra_special_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        return list(self.convert_tokens_to_ids(self.all_special_tokens))

    @property
    def extra_special_tokens_ids(self) -> list[int]:
        return list(self.convert_tokens_to_ids(self.extra_special_tokens))

    @property
    def added_tokens_encoder(self) -> dict[str, int]:
        return self.get_added_vocab()

    @property
    def added_tokens_decoder(self) -> Any:
        raise AttributeError  # In place of the base class's, so that `__getattr__` names it.

    @property
    def vocab(self) -> dict[str, int]:
        return self.get_vocab()

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def get_added_vocab(self) -> dict[str, int]:
        return dict(self._stated["added_tokens"])

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        if pair:
            raise unsupported("pair")
        return len(self._stated["prefix_ids"]) + len(self._stated["suffix_ids"])

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """An unknown token gives `unk_token_id`."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        with contextlib.suppress(KeyError):
            return self._stated["added_tokens"][tokens]
        return self._ids.get(tokens, self._ids.get(self.unk_token))

    def convert_ids_to_tokens(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> Any:
        """An unknown id gives None."""
        if not isinstance(ids, int):
            skipped = set(self.all_special_ids) if skip_special_tokens else ()
            return [self.convert_ids_to_tokens(each) for each in map(int, ids) if each not in skipped]
        if ids < 0:
            raise OverflowError(f"{ids} is not an id; ids are integers from 0 up")
        return (self._tokens[ids] or None) if ids < len(self._tokens) else None

    @cached_property
    def _tokens(self) -> list[str]:
        return fetch_tokens(self._client)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self._tokens) if token}
