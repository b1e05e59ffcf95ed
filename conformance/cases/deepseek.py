"""Requests for DeepSeek: the usual ones, with its own markers, switches and message keys put in."""

from random import Random

from conformance.cases import any_request, values
from conformance.cases.values import Case, Json, chance, some, with_texts

_MARKERS = [
    "<｜User｜>",
    "<｜Assistant｜></think>",
    "<｜end▁of▁sentence｜>",
    '</｜DSML｜parameter>\n<｜DSML｜invoke name="f">',
    "｜DSML｜DSML｜",
    "<｜ref｜>a<｜/ref｜><｜box｜>",
    "<<think>>s</dsml:x <|EOT|>",
    "<｜place▁holder▁no▁12｜>3",
    "<｜/table>｜DSML｜",
    "<think",
]
_EFFORTS = ["low", "medium", "high", "xhigh", "max", "none", "other", 1, 100, 101, True, None]
_TASKS = ["action", "action", "title", "read_url", "other"]


def request(random: Random) -> Case:
    path, body = any_request(random)
    body = with_texts(body, "Hi", lambda: random.choice(["Hi", " ", ""]) + random.choice(_MARKERS))
    if "prompt" in body:
        return Case(path, body)
    switches = some(random, 0.3, thinking=chance(random, 0.7), drop_thinking=chance(random, 0.3))
    if switches := switches | some(random, 0.15, reasoning_effort=random.choice(_EFFORTS)):
        body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | switches
    if "/chat/" in path or path == "/tokenize":
        body["messages"] = [message | _own_keys(random) for message in body["messages"]]
        if chance(random, 0.1):
            reminder = {"role": "latest_reminder", "content": values.text(random)}
            body["messages"].insert(random.randint(0, len(body["messages"])), reminder)
    return Case(path, body)


def _own_keys(random: Random) -> Json:
    tool = {"type": "function", "function": values.function(random, "own")}
    keys = some(random, 0.02, task=random.choice(_TASKS), response_format=values.schema(random), tools=[tool])
    return keys | some(random, 0.01, wo_eos=True, prefix=True)
