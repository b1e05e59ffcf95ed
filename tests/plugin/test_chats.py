"""Which chats the plugin hands over whole. `make conformance` compares their ids with the real vLLM's."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.serving import wait_until
from tokend_client.vocabulary import fetch_attributes
from tokend_vllm import chat_agreement, log
from tokend_vllm.agreement import Agreement
from tokend_vllm.chat_agreement import ChatAgreement
from tokend_vllm.chats import read_chat, write_body

USER = {"role": "user", "content": "A secret."}
CALL = {"id": "a", "function": {"arguments": "{}", "name": "f"}, "type": "function"}
TOOL = {"type": "function", "function": {"name": "f", "description": None, "parameters": {}}}
PART = {"type": "text", "text": "Hi"}


def chat_of(*messages, salt=None, **arguments):
    params = SimpleNamespace(
        chat_template=None,
        chat_template_content_format="auto",
        chat_template_kwargs={"add_generation_prompt": True, "tokenize": False, **arguments},
    )
    return read_chat(list(messages), params, False, salt)


class Stock:
    """A vLLM that renders as the server does, once `edit` has changed the messages."""

    def __init__(self, client, edit=list, template=None):
        self.client, self.edit, self.template = client, edit, template

    def stock_template(self, setup):
        return self.template

    def stock_prompt(self, setup, messages, tools):
        encoding = self.client.render(write_body(setup, self.edit(messages), tools), return_text=True)
        return {"prompt_token_ids": encoding.ids, "prompt": encoding.text}


@pytest.fixture(autouse=True)
def fresh_log(monkeypatch, caplog):
    monkeypatch.setattr(log, "_logged", set())
    caplog.set_level(logging.INFO, "vllm.tokend")


def test_a_body_has_the_chat_its_arguments_and_its_salt():
    messages = [USER, {"role": "assistant", "content": None, "refusal": None, "tool_calls": [CALL]}]
    assert json.loads(chat_of(*messages, salt="tenant", tools=[TOOL], enable_thinking=False).body) == {
        "messages": messages,
        "tools": [TOOL],
        "add_generation_prompt": True,
        "continue_final_message": False,
        "chat_template_kwargs": {"enable_thinking": False},
        "cache_salt": "tenant",
    }
    effort = json.loads(chat_of(USER, reasoning_effort="low", enable_thinking=True).body)
    assert (effort["reasoning_effort"], effort.get("chat_template_kwargs")) == ("low", None)
    assert chat_of(USER, thinking=1).setup != chat_of(USER, thinking=True).setup


@pytest.mark.parametrize(
    "message",
    [
        USER | {"role": "observer"},
        USER | {"role": "system"},
        USER | {"task": "query"},
        USER | {"content": None},
        USER | {"content": "\ud800"},
        USER | {"content": [PART, {"type": "image_url", "image_url": {"url": "data:,"}}]},
        USER | {"content": [PART | {"cache_control": {}}]},
        {"role": "assistant", "content": "", "refusal": "No."},
        {"role": "assistant", "tool_calls": [dict(reversed(CALL.items()))]},
        {"role": "assistant", "tool_calls": [CALL | {"function": {"arguments": {}, "name": "f"}}]},
    ],
)
def test_a_message_that_no_probe_resembles_stays_local(message, caplog):
    assert chat_of(USER, message) is chat_of(message) is None
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"tools": []},
        {"tools": [TOOL | {"defer_loading": True}]},
        {"tools": [TOOL | {"function": TOOL["function"] | {"parameters": {"default": float("nan")}}}]},
        {"continue_final_message": True},
        {"documents": [{"text": "Hi"}]},
        {"truncation": True},
        {"thinking": "auto"},
        {"persona": "x" * 2000},
    ],
)
def test_tools_and_arguments_that_no_probe_resembles_stay_local(arguments):
    assert chat_of(USER, **arguments) is None


def test_content_that_can_be_read_only_once_is_left_unread():
    message = {"role": "assistant", "content": iter([PART, {"type": "refusal", "refusal": "No."}])}
    assert chat_of(USER, message) is None
    assert len(list(message["content"])) == 2


def test_a_chat_goes_whole_once_its_setup_is_probed(client):
    agreement = ChatAgreement(Stock(client), Agreement(local_tokens=("<x>",)), fetch_attributes(client))
    assert agreement.render(client, chat_of(USER), None, 30) is None
    prompt = wait_until(lambda: agreement.render(client, chat_of(USER), None, 30))
    assert prompt["prompt_token_ids"] == client.render({"messages": [USER]}).ids
    assert USER["content"] in prompt["prompt"]
    assert agreement.render(client, chat_of(USER), len(prompt["prompt_token_ids"]) - 1, 30) is None
    for text in ("<x>", "x\u0898"):
        assert agreement.render(client, chat_of(USER | {"content": text}), None, 30) is None


def without_reasoning(messages):
    return [message | {"content": "?"} if message.get("reasoning") else message for message in messages]


def refusing_names(messages):
    return [] if any("name" in message for message in messages) else messages


@pytest.mark.parametrize(
    ("stock", "attributes", "reason"),
    [
        ({"edit": without_reasoning}, {}, "differs on a probe (reasoning)"),
        ({"edit": refusing_names}, {}, "differs on a probe (the system's name)"),
        ({"template": "{{ messages }}"}, {}, "has another template"),
        ({"template": "strftime_now"}, {"chat_templates": {"default": "strftime_now"}}, "reads the clock"),
        ({}, {"template_args": {"persona": "pirate"}}, "only tokend has a default"),
    ],
)
def test_one_difference_keeps_the_setup_local(client, caplog, stock, attributes, reason):
    agreement = ChatAgreement(Stock(client, **stock), Agreement(), fetch_attributes(client) | attributes)
    wait_until(lambda: agreement.render(client, chat_of(USER), None, 30) or caplog.records)
    assert agreement.render(client, chat_of(USER), None, 30) is None
    assert reason in caplog.text
    assert "secret" not in caplog.text


def test_threads_with_more_setups_than_are_kept_get_the_right_ids_or_none(client, monkeypatch):
    monkeypatch.setattr(chat_agreement, "_MAX_SETUPS", 2)
    agreement = ChatAgreement(Stock(client), Agreement(), fetch_attributes(client))
    chats = [chat_of(USER, add_generation_prompt=bool(number % 2), number=number) for number in range(4)]

    def ids_of(chat):
        return wait_until(lambda: agreement.render(client, chat, None, 30), 120)["prompt_token_ids"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ids_of, chats)) == [client.render(chat.body).ids for chat in chats]
    assert len(agreement._verdicts) == 2
