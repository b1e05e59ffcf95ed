"""Cuts a long text up. One call into C holds the GIL to its end, but a loop over slices hands it over."""

from collections.abc import Iterator

# The slowest method of `str` takes a few milliseconds on this many.
SLICE_CHARS = 1 << 17


def slices(text: str, unbroken: str = "") -> Iterator[str]:
    """No cut parts an occurrence of `unbroken`, of those that `split` and `replace` would find."""
    start = 0
    while start < len(text):
        end = start + max(SLICE_CHARS, len(unbroken))
        if len(unbroken) > 1:
            # The search that follows the last whole occurrence decides, since occurrences may overlap.
            searched = end - len(text[start:end].split(unbroken)[-1]) if end < len(text) else end
            if (found := text.find(unbroken, searched, end + len(unbroken) - 1)) >= 0:
                end = found + len(unbroken)
        yield text[start:end]
        start = end
