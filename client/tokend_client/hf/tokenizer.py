"""The half of a tokenizer that calls tokend: encoding, chats and decoding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from tokend_client.client import Client
from tokend_client.errors import InvalidArgument, ModelNotFound
from tokend_client.hf.base import BatchEncoding, unsupported
from tokend_client.hf.batches import Columns, Lengths, to_lists, to_tensor, within_limits
from tokend_client.hf.vocabulary import RemoteVocabulary
from tokend_client.requests import Json
from tokend_client.results import Encoding

T = TypeVar("T", bound=Sequence[Any])

_FORCES_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
# In this order, clean-up takes the spaces out of each.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# An upper bound on the wire for a character or an id, and for what frames an item.
_UNIT_BYTES, _ITEM_BYTES = 4, 16


def _refused(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise unsupported(name)

    return refuse


def _require_unset(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False and value != 0:
            raise unsupported(name)


class RemoteTokenizer(RemoteVocabulary):
    """Gives what `AutoTokenizer` gives, or raises an error that names what it does not support.

    If tokend runs with `--no-like-transformers`, it gives what `PreTrainedTokenizerFast` does.
    """

    is_fast = True
    add_tokens = _refused("add_tokens")
    add_special_tokens = _refused("add_special_tokens")
    from_pretrained = _refused("from_pretrained")
    save_pretrained = _refused("save_pretrained")
    save_vocabulary = _refused("save_vocabulary")
    push_to_hub = _refused("push_to_hub")

    def __init__(self, address: str = "127.0.0.1:50051", model: str | None = None, **settings: Any) -> None:
        """`settings` are those of `Client`. It pins the fingerprint, since it keeps the vocabulary."""
        with Client(address, **settings) as client:
            server = client.info()
        named = [each for each in server.models if not model or model in (each.name, *each.aliases)]
        if not named:
            names = [each.name for each in server.models]
            raise ModelNotFound(f"{address} does not serve {model!r}; choose from {names}")
        self.name_or_path, self._address, self._limits = named[0].name, address, server.limits
        self._settings: dict[str, Any] = {
            "model": model or named[0].name,
            "fingerprint": named[0].fingerprint,
        } | settings
        super().__init__()

    def __call__(self, text: str | Sequence[str], text_pair: None = None, **options: Any) -> BatchEncoding:
        texts = [text] if isinstance(text, str) else text
        if not isinstance(texts, list | tuple):
            raise ValueError(f"text must be a string or a list of strings, not {type(text).__name__}")
        _require_unset(text_pair=text_pair)
        if any(isinstance(each, list | tuple) for each in texts):
            raise unsupported("text_pair or is_split_into_words")

        def encode(**settings: Any) -> list[Encoding]:
            if len(texts) == 1:
                return [self._client.encode(texts[0], **settings)]
            return [each for run in self._runs(texts) for each in self._client.encode_batch(run, **settings)]

        return self._shape(encode, not isinstance(text, str), **options)

    def encode(
        self, text: str, text_pair: None = None, add_special_tokens: bool = True, **options: Any
    ) -> Any:
        return self(text, text_pair, add_special_tokens=add_special_tokens, **options)["input_ids"]

    def tokenize(self, text: str, pair: None = None, add_special_tokens: bool = False, **options: Any) -> Any:
        """Each token is spelled as in the vocabulary."""
        if not isinstance(text, str):
            raise unsupported("tokenize of a batch", "give one string")
        splits = options.pop("split_special_tokens", None)
        _require_unset(pair=pair, **options)
        return self.convert_ids_to_tokens(
            self.encode(text, None, add_special_tokens, split_special_tokens=splits)
        )

    def apply_chat_template(
        self,
        conversation: Sequence[Json] | Sequence[Sequence[Json]],
        tools: Sequence[Json] | None = None,
        documents: Sequence[Json] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        *,
        sanitize_control_tokens: bool | None = None,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_dict: bool = True,
        return_assistant_tokens_mask: bool = False,
        tokenizer_kwargs: Json | None = None,
        **variables: Any,
    ) -> Any:
        if sanitize_control_tokens or (
            sanitize_control_tokens is None and self.sanitize_control_tokens and tokenize
        ):
            raise unsupported("sanitize_control_tokens", "use Client.encode_chat with escape_content=True")
        if any(map(callable, tools or ())):
            raise unsupported("functions as tools", "pass each through transformers.utils.get_json_schema")
        _require_unset(
            chat_template=chat_template not in (None, self.chat_template),
            return_assistant_tokens_mask=return_assistant_tokens_mask,
            continue_final_message=isinstance(continue_final_message, str),
        )
        if not conversation:
            raise ValueError("the conversation is empty; give at least one message")
        is_batch = not isinstance(conversation[0], Mapping)
        chats: Any = conversation if is_batch else [conversation]
        stated = self._stated.get("special_tokens_map", {})
        if unset := [role for role in stated if role not in self.special_tokens_map | variables]:
            raise unsupported(f"chats with {unset[0]} unset", "set it again")
        changed = {
            role: token for role, token in self.special_tokens_map.items() if token != stated.get(role)
        }
        variables = changed | variables | ({} if documents is None else {"documents": documents})

        def encode(**settings: Any) -> list[Encoding]:
            settings |= {"continue_final_message": continue_final_message, "template_args": variables}
            encodings = [
                self._client.encode_chat(
                    getattr(chat, "messages", chat),
                    tools,
                    add_generation_prompt,
                    escape_content=False,
                    **settings,
                )
                for chat in chats
            ]
            if any(encoding.images for encoding in encodings):
                raise unsupported("images", "use Client.encode_chat, which expands them as a processor does")
            return encodings

        if not tokenize:
            texts = [encoding.text or "" for encoding in encode(return_text=True)]
            return texts if is_batch else texts[0]
        batch = self._shape(
            encode,
            is_batch,
            add_special_tokens=False,
            padding=padding,
            truncation=truncation,
            max_length=max_length,
            return_tensors=return_tensors,
            **(tokenizer_kwargs or {}),
        )
        return batch if return_dict else batch["input_ids"]

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **others: Any,
    ) -> Any:
        """Rows of ids give a list of strings."""
        _require_unset(**others)
        ids = to_lists(token_ids["input_ids"] if isinstance(token_ids, Mapping) else token_ids)
        ids = [ids] if isinstance(ids, int) else ids
        is_batch = bool(ids) and isinstance(ids[0], list)
        texts = self._decode_rows(ids if is_batch else [ids], skip_special_tokens)
        if clean_up_tokenization_spaces is None:
            clean_up_tokenization_spaces = self.clean_up_tokenization_spaces
        if clean_up_tokenization_spaces and (not self._stated["is_bpe"] or self._stated[_FORCES_CLEAN_UP]):
            for spaced in _SPACED:
                texts = [text.replace(spaced, spaced.strip()) for text in texts]
        return texts if is_batch else texts[0]

    def batch_decode(self, sequences: Any, *options: Any, **named: Any) -> list[str]:
        texts = self.decode(sequences, *options, **named) if len(sequences) else []
        return [texts] if isinstance(texts, str) else texts

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        if not all(token in self._ids for token in tokens):
            raise unsupported("convert_tokens_to_string of tokens outside the vocabulary")
        return self._client.decode(self.convert_tokens_to_ids(tokens), skip_special_tokens=False)

    def close(self) -> None:
        self._client.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in another process, makes its own connections."""
        return {
            name: value for name, value in vars(self).items() if name not in ("_client", "_tokens", "_ids")
        }

    def __repr__(self) -> str:
        return f"RemoteTokenizer({self._address!r}, {self.name_or_path!r})"

    @cached_property
    def _client(self) -> Client:  # type: ignore[override]
        return Client(self._address, **self._settings)

    def _runs(self, items: Sequence[T]) -> Iterator[list[T]]:
        sizes = [_UNIT_BYTES * len(item) + _ITEM_BYTES for item in items]
        # The other half is left for the request's settings.
        return within_limits(
            items, sizes, self._limits["max-batch-items"], self._limits["max-request-bytes"] // 2
        )

    def _decode_rows(self, rows: list[list[int]], skips: bool) -> list[str]:
        def decode(rows: list[list[int]]) -> list[str]:
            return [text for run in self._runs(rows) for text in self._client.decode_batch(run, skips)]

        try:
            return decode(rows)
        except InvalidArgument:  # A model may have more ids than its tokenizer. `tokenizers` drops those.
            return decode([[each for each in row if self.convert_ids_to_tokens(each)] for row in rows])

    def _shape(
        self,
        encode: Callable[..., list[Encoding]],
        is_batch: bool,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool | None = None,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        return_token_type_ids: bool | None = None,
        return_attention_mask: bool | None = None,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        return_length: bool = False,
        verbose: bool = True,
        **others: Any,
    ) -> BatchEncoding:
        """Takes the keyword arguments of a tokenizer's call, and gives its result."""
        _require_unset(**others)
        lengths = Lengths.read(padding, truncation, max_length, pad_to_multiple_of, self.model_max_length)
        if lengths.pads and self.pad_token_id is None:
            raise ValueError(
                "there is no token to pad with; set one: tokenizer.pad_token = tokenizer.eos_token"
            )
        if split_special_tokens is False and self.split_special_tokens:
            raise unsupported("split_special_tokens=False, on a model whose config sets it")
        encodings = encode(
            add_special_tokens=add_special_tokens,
            split_special_tokens=self.split_special_tokens
            if split_special_tokens is None
            else split_special_tokens,
            max_tokens=lengths.truncate_to,
            truncation_side=self.truncation_side,
            offsets="chars" if return_offsets_mapping else None,
        )
        columns: Columns = {"input_ids": [encoding.ids for encoding in encodings]}
        if self._wants("token_type_ids", return_token_type_ids):
            if self._stated["has_token_types"]:
                raise unsupported("token_type_ids for this model", "pass return_token_type_ids=False")
            columns["token_type_ids"] = [[0] * len(encoding) for encoding in encodings]
        if self._wants("attention_mask", return_attention_mask):
            columns["attention_mask"] = [[1] * len(encoding) for encoding in encodings]
        if return_special_tokens_mask:
            before, after = (
                len(self._stated[end]) * add_special_tokens for end in ("prefix_ids", "suffix_ids")
            )
            columns["special_tokens_mask"] = [
                [1] * before + [0] * (len(encoding) - before - after) + [1] * after for encoding in encodings
            ]
        if return_offsets_mapping:
            # `tokenizers` trims the first offset by another rule, and does so after it has truncated.
            if self.truncation_side == "left" and any(encoding.truncated for encoding in encodings):
                raise unsupported("return_offsets_mapping with truncation on the left")
            columns["offset_mapping"] = [encoding.offsets for encoding in encodings]
        if lengths.pads:
            lengths.pad(columns, self.pad_token_id, padding_side or self.padding_side)
        counts = {"length": list(map(len, columns["input_ids"]))} if return_length else {}
        if return_tensors:
            return BatchEncoding(
                {name: to_tensor(rows, return_tensors) for name, rows in (columns | counts).items()}
            )
        return BatchEncoding({name: rows if is_batch else rows[0] for name, rows in columns.items()} | counts)

    def _wants(self, column: str, choice: bool | None) -> bool:
        return column in self.model_input_names if choice is None else choice
