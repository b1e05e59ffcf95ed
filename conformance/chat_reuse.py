"""Checks that reuse changes no result, for each chat template in a folder, such as trl's.

Each template renders seeded histories three ways: with the chat cache, without it, and in plain Jinja.
"""

import dataclasses
import json
import logging
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import click
from jinja2.sandbox import ImmutableSandboxedEnvironment

from conformance.chat_histories import APIS, history
from tokend.errors import RequestError
from tokend.text.backends.ids_json import ids_to_json
from tokend.text.loading import load_model
from tokend.text.model import Model
from tokend.text.prompts.apis.requests import PARSERS, Body, EncodeChat, Request
from tokend.text.prompts.chat_encoder import LEAST_REUSED_BYTES, ChatEncoder
from tokend.text.prompts.renderers.template.template import ChatTemplate
from tokend.text.prompts.request_limits import DEFAULT_LIMITS
from tokend.text.prompts.reuse.chat_cache import ChatCache
from tokend.text.spec import Json
from tokend.text.tasks import Encoded, EncodeOptions


def body_of(api: str, fields: Json) -> Body:
    if api != "encode_chat":
        return PARSERS[api](json.dumps(fields).encode(), DEFAULT_LIMITS)
    tools, arguments = (json.dumps(fields.get(name)).encode() for name in ("tools", "chat_template_kwargs"))
    messages = [json.dumps(message).encode() for message in fields["messages"]]
    return EncodeChat(messages=messages, tools=tools, template_args=arguments)


def outcome(encoder: ChatEncoder, body: Body, reuses: bool, **fields: Any) -> object:
    """All that a caller could see. A request of no size stays out of the cache."""
    request = Request(body, return_text=True, wants_json=True, size=LEAST_REUSED_BYTES * reuses, **fields)
    [result] = encoder.encode([request], EncodeOptions(add_special_tokens=False))
    if not isinstance(result, Encoded):
        return str(result)
    return result.text, result.ids, result.ids_json or ids_to_json(result.ids), result.images


def differences(model: Model, seeds: range, steps: int, **fields: Any) -> Iterator[str | None]:
    """For each request that is served, None. For each whose result reuse changes, which it was."""
    encoder = ChatEncoder(model, chats=ChatCache(64 << 20))
    has_images = not isinstance(model.image_family, str)
    for seed in seeds:
        api = APIS[seed % len(APIS)]
        for step, given in enumerate(history(Random(seed), api, steps, has_images, not model.tekken)):
            expected = outcome(encoder, body := body_of(api, given), False, **fields)
            if outcome(encoder, body, True, **fields) != expected:
                yield f"seed {seed}, {api}, step {step}"
            elif not isinstance(expected, str):
                yield None


def _plain_jinja() -> ImmutableSandboxedEnvironment:
    def refuse(message: str) -> None:
        raise ValueError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    jinja.globals["raise_exception"] = refuse
    return jinja


def _check(model: Model, source: str, seeds: range, steps: int) -> list[str | None]:
    # Plain Jinja has no `generation` tag, which writes nothing.
    source = source.replace("endgeneration", "endwith").replace(" generation ", " with ")
    plain, render = _plain_jinja().from_string(source), ChatTemplate.render
    found: list[str | None] = []

    def compared(template: ChatTemplate, chat: Any, variables: Json, budget: Any) -> bytes:
        if chat.memo.is_on:
            return render(template, chat, variables, budget)
        try:
            expected = plain.render({**template.special_tokens, **variables}).encode()
        except Exception:  # A template can raise anything.
            expected = None
        try:
            text = render(template, chat, variables, budget)
        except RequestError as error:
            found.extend([f"plain Jinja renders a chat of which we say: {error}"] * (expected is not None))
            raise
        found.extend(["plain Jinja writes something else"] * (text != expected))
        return text

    with patch.object(ChatTemplate, "render", compared):
        found.extend(differences(model, seeds, steps))
    return found


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", default=8, show_default=True, help="Histories for each template.")
@click.option("--steps", default=30, show_default=True, help="Requests in each history.")
def main(folder: Path, seeds: int, steps: int) -> None:
    logging.disable(logging.WARNING)
    demo, paths, failed, served = load_model("demo"), sorted(folder.glob("*.jinja")), 0, []
    for number, path in enumerate(paths):
        source = path.read_text()
        model = dataclasses.replace(demo, chat_templates={"default": source})
        results = _check(model, source, range(number * seeds, (number + 1) * seeds), steps)
        served.append(results.count(None))
        if faults := list(filter(None, results)):
            failed += 1
            print(f"{path.name}: {len(faults)} differences, first: {faults[0]}", flush=True)
        elif not served[-1]:
            print(f"{path.name}: it refused every chat", flush=True)
    print(f"{len(paths)} templates, {sum(served)} requests served alike, {failed} templates with differences")
    sys.exit(bool(failed) or not any(served))


if __name__ == "__main__":
    main()
