"""Reads the decoder of a tokenizer.json into stages, or says why it cannot be streamed."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from tokend.text.spec import Json, is_byte_level, steps_of
from tokend.text.streaming import stages
from tokend.text.streaming.stages import FirstDiffers, Rewrite, Stage

# One value for each stage.
State = tuple[Any, ...]


class NotStreamable(Exception):
    """The message says which decoder is in the way."""


class _Input(Enum):
    """What the library hands to a decoder, which depends on the decoders before it."""

    TOKENS = auto()
    # Tokens that a stream delivers in parts, such as a run of bytes.
    RUNS = auto()
    WHOLE_TEXT = auto()


class Chain:
    def __init__(self, pipeline: Json) -> None:
        self.is_byte_level = is_byte_level(pipeline)
        self._stages = [stages.ByteLevel()] if self.is_byte_level else list(_stages(pipeline))
        self.initial: State = tuple(stage.initial for stage in self._stages)
        self.steady: State = tuple(stage.steady for stage in self._stages)

    def feed(self, state: State, token: str) -> tuple[State, str]:
        after = list(state)
        text: str | None = token
        for index, stage in enumerate(self._stages):
            if text is not None:
                after[index], text = stage.feed(state[index], text)
        return tuple(after), text or ""

    def flush(self, state: State) -> str:
        text = ""
        for stage, held in zip(self._stages, state, strict=True):
            if text:
                held, passed = stage.feed(held, text)
                text = passed or ""
            text += stage.flush(held)
        return text

    def accepts(self, state: State) -> bool:
        return len(state) == len(self._stages) and all(
            stage.accepts(value) for stage, value in zip(self._stages, state, strict=True)
        )


def _stages(pipeline: Json) -> Iterator[Stage]:
    if pipeline.get("decoder") is None:
        yield FirstDiffers(str, lambda token: " " + token)
        return
    given = _Input.TOKENS
    for step in steps_of(pipeline, "decoder"):
        kind = step.get("type")
        if kind != "Fuse":
            yield _token_stage(step) if given is _Input.TOKENS else _text_stage(step, given)
        if kind in ("Fuse", "ByteLevel"):
            given = _Input.WHOLE_TEXT
        elif kind in ("ByteFallback", "BPEDecoder"):
            given = _Input.RUNS


def _token_stage(step: Json) -> Stage:
    match step:
        case {"type": "Replace", "pattern": {"String": str(old)}, "content": str(new)} if old:
            return _replace(old, new)
        case {"type": "Replace"}:
            return Rewrite(stages.through_library(step))
        case {"type": "Strip", "content": str(content), "start": int(start), "stop": int(stop)}:
            return Rewrite(lambda token: stages.strip(token, content, start, stop))
        case {"type": "Metaspace", "replacement": str(mark), "prepend_scheme": "never"}:
            return _replace(mark, " ")
        case {"type": "Metaspace", "replacement": str(mark)}:
            return FirstDiffers(lambda token: token.replace(mark, ""), lambda token: token.replace(mark, " "))
        case {"type": "WordPiece", "prefix": str(prefix), "cleanup": bool(cleanup)}:
            tidy = stages.clean_up if cleanup else str
            return FirstDiffers(
                tidy, lambda token: tidy(token[len(prefix) :] if token.startswith(prefix) else " " + token)
            )
        case {"type": "BPEDecoder", "suffix": str(suffix)} if suffix:
            return stages.WordSuffix(suffix)
        case {"type": "CTC", "pad_token": str(pad), "word_delimiter_token": str(gap), "cleanup": bool(clean)}:
            return stages.Ctc(pad, gap, clean)
        case {"type": "ByteFallback"}:
            return stages.ByteFallback()
        case {"type": "ByteLevel"}:
            return stages.ByteLevel()
    raise NotStreamable(f"its {step.get('type')} decoder has a form that tokend does not know")


def _text_stage(step: Json, given: _Input) -> Stage:
    """Once tokens are joined, only what works on each character alone, or on the start, is exact."""
    whole = given is _Input.WHOLE_TEXT
    match step:
        case {"type": "Replace", "pattern": {"String": str(old)}, "content": str(new)} if len(old) == 1:
            return _replace(old, new)
        case {"type": "Metaspace", "replacement": str(mark), "prepend_scheme": "never"}:
            return _replace(mark, " ")
        case {"type": "Metaspace", "replacement": str(mark)} if whole:
            return _replace(mark, "")
        case {"type": "Strip", "content": str(content), "start": int(start), "stop": 0} if whole:
            return stages.StripStart(content, start)
    raise NotStreamable(
        f"its {step.get('type')} decoder runs after tokens are joined, so it could change text already sent"
    )


def _replace(old: str, new: str) -> Stage:
    return Rewrite(lambda text: text.replace(old, new))
