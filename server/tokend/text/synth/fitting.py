"""Cuts text to an exact number of tokens.

Ids do not survive decoding and encoding again, so nothing is inferred: every candidate is encoded whole, and
the one returned is one that was counted.
"""

from collections.abc import Callable, Iterator, Sequence

from tokend.errors import StartupError

# A search takes about five tries. The bound is for text that the tokenizer drops.
_MAX_TRIES = 64


def fit(
    count: Callable[[str], int],
    target: int,
    passages: Iterator[str],
    characters_per_token: float,
    fillers: Sequence[str],
) -> str:
    """Text from `passages` for which `count` is `target`. It is empty or starts with a space."""
    text, best, best_count = " ", "", count("")
    # Cutting at `short` gives too few tokens, and at `long` too many.
    short, long = 0, None
    cut, counted = 0, best_count
    for _ in range(_MAX_TRIES):
        if best_count >= target or long == short + 1:
            break
        cut += round((target - counted) * characters_per_token) or (1 if counted < target else -1)
        if long is not None and not short < cut < long:
            cut = (short + long) // 2
        text = _extended(text, passages, cut)
        # Whatever trims the prompt on its way to the model must not change its length.
        candidate = text[:cut].rstrip()
        counted = count(candidate)
        if counted > target:
            long = cut
        else:
            short, best, best_count = cut, candidate, counted
    return _fill(count, target, best, best_count, fillers)


def _extended(text: str, passages: Iterator[str], length: int) -> str:
    parts, missing = [text], length - len(text)
    while missing > 0:
        parts.append(next(passages))
        missing -= len(parts[-1])
    return "".join(parts)


def _fill(count: Callable[[str], int], target: int, text: str, counted: int, fillers: Sequence[str]) -> str:
    """One character can be several tokens, so no cut may be right. Short words make up the difference."""
    for filler in fillers:
        while counted < target and counted < (longer := count(text + filler)) <= target:
            text, counted = text + filler, longer
    if counted != target:
        raise StartupError(
            f"no text from this corpus encodes to exactly {target} tokens (the nearest has {counted}); "
            "ask for more tokens, or give another --corpus"
        )
    return text
