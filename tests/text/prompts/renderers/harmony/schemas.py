"""Seeded JSON values and schemas, well formed or not."""

import struct

TEXTS = [
    "",
    "a",
    "b",
    "null",
    "é🦜",
    'say "x"\\',
    "1\n2",
    "1\r\n\r\n2\r",
    "\n",
    "\r\r\n",
    "\0\x1f\x7f\u2028\t\b",
]
TYPES = ["object"] * 4 + ["string", "string", "array", "array", "integer", "number", "boolean", "null", "x"]


def number(rng):
    bits = struct.unpack("d", struct.pack("Q", rng.randrange(0x7FE << 52)))[0]
    scaled = round(rng.random(), rng.randint(0, 17)) * 10.0 ** rng.randint(-9, 23)
    whole = rng.choice([0, 7, 2**63, 2**64, 10 ** rng.randrange(40), rng.getrandbits(90)]) + rng.randint(
        -1, 1
    )
    return rng.choice([bits, scaled, whole, 0.0, 1e-5, 1e15, 1e16, 5e-324]) * rng.choice([1, -1])


def value(rng, depth=2):
    if depth and rng.random() < 0.3:
        members = {rng.choice(TEXTS): value(rng, depth - 1) for _ in range(rng.randrange(4))}
        return rng.choice([members, list(members.values())])
    return rng.choice([None, True, False, number(rng), number(rng), *rng.choices(TEXTS, k=3)])


def schema(rng, depth):
    def some(make):
        return [value(rng) if rng.random() < 0.1 else make() for _ in range(rng.randrange(4))]

    def text():
        return rng.choice(TEXTS[: rng.choice([3, 99])])

    def inner():
        return schema(rng, depth - 1)

    keywords = {
        "type": (0.9, lambda: rng.choice(TYPES) if rng.random() < 0.9 else some(lambda: rng.choice(TYPES))),
        "description": (0.5, text),
        "default": (0.4, lambda: value(rng)),
        "nullable": (0.3, lambda: True),
        **dict.fromkeys(("title", "format", "const", "$ref"), (0.1, text)),
        **dict.fromkeys(("enum", "examples", "required"), (0.3, lambda: some(text))),
        "properties": (0.8 * bool(depth), lambda: {text(): each for each in some(inner)}),
        "items": (0.6 * bool(depth), inner),
        **dict.fromkeys(("oneOf", "anyOf", "allOf"), (0.2 * bool(depth), lambda: some(inner))),
    }
    chosen = [(name, make) for name, (chance, make) in keywords.items() if rng.random() < chance]
    return {name: value(rng) if rng.random() < 0.05 else make() for name, make in chosen}
