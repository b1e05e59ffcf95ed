"""Measures the peak memory of options and of chats on their worst inputs, and fails if tokend states less."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import click
import msgspec

from loadtest.engine_memory import Case, measure
from tokend.text.loading import load_model
from tokend.text.model import Model
from tokend.text.prompts.apis.requests import EncodeChat, Request
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.tasks import Encoded, EncodeOptions
from tokend.transport.http.replies import json_ids, json_spans, to_json
from tokend.transport.rpc.messages import encoding_reply

# A forked child maps the pages of its libraries again, and fills the tables that offsets share.
_NOISE_BYTES = 8 << 20
_OPTIONS = {
    "ids": EncodeOptions(),
    "offsets": EncodeOptions(offsets="bytes"),
    "tokens": EncodeOptions(return_tokens=True),
    "cut offsets": EncodeOptions(offsets="utf16", max_tokens=1000),
}


def _json_reply(encoded: Encoded) -> bytes:
    return to_json([json_ids(encoded.ids), encoded.tokens, json_spans(encoded.offsets)])


def option_cases(model: Model, size: int) -> Iterator[Case]:
    def run(text: bytes, options: EncodeOptions, reply: Any) -> None:
        if isinstance(encoded := model.encode([text], options)[0], Encoded):
            reply(encoded)

    for kind, unit in {"digits": "▁1111111", "controls": "\x01", "NFC growth": "\U0001d160"}.items():
        text = unit.encode() * (size // len(unit.encode()))
        for name, options in _OPTIONS.items():
            for form, reply in (("gRPC", encoding_reply), ("JSON", _json_reply)):
                stated = model.memory_to_encode(len(text), options)
                yield Case(f"{name} of {kind}, {form}", len(text), stated, partial(run, text, options, reply))


def chat_cases(model: Model, size: int) -> Iterator[Case]:
    encoder, options = ChatEncoder(model), EncodeOptions(add_special_tokens=False)
    marker = next(token.content for token in model.added_tokens if token.special)

    def run(body: bytes, escape: bool) -> None:
        chat = Request(EncodeChat(**msgspec.json.decode(body)), escape, return_text=True)
        if isinstance(encoded := encoder.encode([chat], options)[0], Encoded):
            _json_reply(encoded)

    # Written as JSON: objects that this process had freed would hide the child's growth.
    user = '{"messages":[{"role":"user","content":%s}]}'
    values = min(size // 3, 900_000)
    for name, body in {
        "an emoji": user % f'"🦜{"1" * size} "',
        "empty parts": user % ("[" + '"",' * values + '""]'),
        "markers": user % f'"{marker * min(size // len(marker), 90_000)}"',
        "nested tools": '{"messages":[{"role":"user","content":"a"}],"tools":['
        + '{"":{"":{"":{}}}},' * (values // 4)
        + "{}]}",
    }.items():
        data = body.encode()
        for escape in (False, True):
            stated = encoder.memory_to_encode(len(data), options)
            yield Case(f"chat of {name}{', escaped' * escape}", len(data), stated, partial(run, data, escape))


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--megabytes", default=4.3, show_default=True, help="The size of each text.")
def main(models: tuple[str, ...], megabytes: float) -> None:
    too_low, size = 0, int(megabytes * 1e6)
    for source in models:
        model = load_model(source)
        print(f"\n{source} on {model.backend.name}: memory for each byte of input")
        for case in (*option_cases(model, size), *chat_cases(model, size)):
            peak, _ = measure(case.run)
            fails = peak > case.stated + _NOISE_BYTES
            too_low += fails
            print(
                f"  {case.name:36}{peak / case.size:7.1f} used{case.stated / case.size:7.1f} stated"
                f"{'  TOO LOW' * fails}",
                flush=True,
            )
    sys.exit(f"{too_low} stated costs are too low" if too_low else 0)


if __name__ == "__main__":
    main()
