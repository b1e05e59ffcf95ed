"""Seeded texts that sit on the edges of patterns, normalizers and added tokens."""

import sys

CODE_POINTS = [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]
_ATOMS = [
    *"aAsStTdDmMlLrReEvVzZ019 \t\n\r\v\f\0\x1c\x7f'''\"/\\.,:;)+-_<>|=!#",
    *["  ", "   ", " " * 17, "\r\n", "\n\n", " \n", "\n ", "//", "...", "123", "12345", "3.14"],
    *["'s", "'S", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'lL", "'d", "’s", " the", "The", "HTTP", "ing"],
    # White space, and what only looks like it.
    *"\x85\xa0\u1680\u180e\u2000\u2003\u200b\u200d\u2028\u2029\u202f\u3000\ufeff\xad▁Ġ",
    # Title case, modifier letters, and letters that fold or normalize to ASCII.
    *"éÉßİıǅᾈʰーªKÅΩяЯσΣאاकกあア゠・語龥龦한가\U00020000\U0001d400",
    # Numbers of each category.
    *"٣३１½²①Ⅷ〇\U0001d7d8",
    # Marks, and characters that NFC joins, splits or reorders.
    *"\u0301\u0308\u0323\u0338\u0344\u0345\u093c\u093e\u0958\u0e31\u1100\u1161\u11a8\u3099\u20dd\ufe0f\U0001d160",
    *"。、，€©😀🇯\ufffd\ue000\U000e0041\U0010ffff",
    # A letter that folds to "s", unassigned kana, and characters that only some of the library's tables know.
    *["ſ", "'ſ", "\u3097", "\u0898", "\u1ac1", "\U00011f41", "\U000105d2", "\U00012550", "\U00040000"],
]


def in_contexts(code):
    """The character beside letters, digits, spaces, apostrophes, marks, symbols and itself."""
    # Four in five code points lie up there, all unassigned or for private use, so they get fewer contexts.
    if code > 0x34000 and code >> 12 != 0xE0:
        return "a_1 _'_".replace("_", chr(code))
    return "_a_A_a 1_1 _ '_a'_a'l_\n_\u0323x\u0345_\u0334!_!語_語__  _".replace("_", chr(code))


def awkward(rng, count, added_tokens):
    tokens = rng.sample(added_tokens, min(len(added_tokens), 8))
    rare = [chr(code) for code in rng.sample(CODE_POINTS, 3) + rng.sample(CODE_POINTS[:0xD800], 12)]
    atoms = [*_ATOMS, *tokens, *(token[:-1] for token in tokens[:2]), *rare]
    # Half the texts come from a few atoms, so that the same ones meet in many orders.
    pools = [atoms] * 20 + [rng.sample(atoms, rng.randrange(2, 9)) for _ in range(20)]
    # The longer ones cross the 64-byte blocks of vector scans.
    lengths = rng.choices([*range(1, 13)] * 4 + [30, 90], k=count)
    return [
        "".join(rng.choices(pool, k=k)) for pool, k in zip(rng.choices(pools, k=count), lengths, strict=True)
    ]
