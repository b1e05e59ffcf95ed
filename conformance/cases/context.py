"""Requests on either side of a short context length."""

from random import Random

from conformance.cases.values import Case, Json, chance, some

CONTEXT_LENGTH = 48


def near_the_context_length(random: Random) -> Case:
    # A digit is an id. vLLM's /tokenize has a limit of its own, far above the context length.
    count = random.randint(1, 60) if chance(random, 0.95) else random.randint(131_069, 131_074)
    prompt = "".join(random.choices("0123456789", k=count))
    messages = [{"role": "user", "content": prompt}]
    ids = [random.randrange(10, 500) for _ in range(CONTEXT_LENGTH + random.randint(-2, 1))]
    outputs = some(random, 0.4, max_tokens=_size(random), max_completion_tokens=_size(random))
    only_echo = {"max_tokens": 0, "echo": True} if chance(random, 0.3) else outputs
    response = some(random, 0.5, max_output_tokens=_size(random), truncation="auto")
    completion = {"prompt": random.choice([prompt, ["1", prompt], ids]), **only_echo, **_truncation(random)}
    return random.choice(
        [
            Case("/v1/completions/render", completion),
            Case("/v1/chat/completions/render", {"messages": messages, **outputs, **_truncation(random)}),
            Case("/v1/messages/render", {"messages": messages, "max_tokens": _size(random)}),
            Case("/v1/responses/render", {"input": prompt, **response}),
            Case("/tokenize", random.choice([{"prompt": prompt}, {"messages": messages}])),
        ]
    )


def _size(random: Random) -> int:
    return random.choice([1, 20, 20, CONTEXT_LENGTH - 1, CONTEXT_LENGTH, CONTEXT_LENGTH + 1])


def _truncation(random: Random) -> Json:
    keep = -1 if chance(random, 0.4) else max(_size(random), 2)
    return some(random, 0.5, truncate_prompt_tokens=keep, truncation_side=random.choice(["left", "right"]))
