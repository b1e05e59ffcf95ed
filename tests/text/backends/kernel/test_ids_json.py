import json
import random

import pytest

from tests.text.backends.kernel.comparisons import SIMD_LEVELS
from tokend.text.backends.ids_json import _without_kernel, ids_to_json
from tokend.text.backends.interface import pack_ids
from tokend.text.backends.kernel import _native

WRITERS = {"chosen": ids_to_json, "no kernel": _without_kernel} | {
    f"simd {simd}": lambda ids, simd=simd: _native.ids_to_json(ids, simd) for simd in SIMD_LEVELS
}


@pytest.mark.parametrize("name", WRITERS)
def test_ids_are_written_as_json_writes_them(name):
    rng = random.Random(0)
    edges = [10**digits + step for digits in range(10) for step in (-1, 0)] + [2**32 - 1]
    cases = [rng.choices(edges[: rng.randint(1, len(edges))], k=size % 40) for size in range(400)]
    for ids in [*cases, [2**32 - 1] * 1000, [*range(300_000)], [*range(0, 10_000_100, 97)]]:
        expected = json.dumps(ids, separators=(",", ":")).encode()
        assert WRITERS[name](pack_ids(ids)) == expected
        assert WRITERS[name](memoryview(b"-" + pack_ids(ids))[1:]) == expected


def test_a_partial_id_is_refused():
    with pytest.raises(ValueError, match="multiple of"):
        ids_to_json(b"\1\0\0")
