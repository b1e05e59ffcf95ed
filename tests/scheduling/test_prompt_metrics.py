"""The lengths of prompts and their truncations, as a real server counts them."""

from collections import Counter

NAMES = [f"tokend_prompt_tokens_{part}" for part in ("bucket", "sum")] + ["tokend_truncations_total"]


def test_each_prompt_is_counted_once_by_its_length(demo_server, client):
    def read():
        return Counter({each.labels.get("le", each.name): each.value for each in demo_server.samples(*NAMES)})

    before, text = read(), "Some words to count. " * 50
    chat = [{"role": "user", "content": text}]
    prompts = [
        client.encode(text),
        client.encode(text, max_tokens=16),
        *client.encode_batch(["", text, text], max_tokens=17),
        client.encode_chat(chat, max_tokens=40),
        *client.render_prompts({"prompt": ["a", text], "truncate_prompt_tokens": 64}),
    ]
    client.decode(prompts[0].ids)
    (change := read()).subtract(before)
    assert change.pop("tokend_truncations_total") == 5
    assert change.pop("tokend_prompt_tokens_sum") == sum(map(len, prompts))
    assert len(change) == 18
    assert change == {edge: sum(len(each) <= float(edge) for each in prompts) for edge in change}
