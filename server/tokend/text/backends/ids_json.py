"""Packed ids as JSON, which takes a general encoder about as long as tokenizing does."""

from collections.abc import Callable

import numpy as np
import orjson


def _without_kernel(ids: bytes | memoryview) -> bytes:
    return orjson.dumps(np.frombuffer(ids, "<u4"), option=orjson.OPT_SERIALIZE_NUMPY)


# From little-endian uint32 to the bytes of an array, such as b"[1,20]".
ids_to_json: Callable[[bytes | memoryview], bytes]
try:
    from tokend.text.backends.kernel import _native

    ids_to_json = _native.ids_to_json
except ImportError:
    ids_to_json = _without_kernel
