"""Encodes Harmony messages with the model's own backend.

Harmony encodes each text apart, as plain text. So a marker in a message never becomes a control token.
"""

from collections.abc import Iterator
from datetime import date

from msgspec import structs

from tokend.errors import BadField, checked
from tokend.text.backends.interface import pack_ids
from tokend.text.model import Model
from tokend.text.prompts.apis.fields import Limits
from tokend.text.prompts.renderers.harmony.controls import Control
from tokend.text.prompts.renderers.harmony.tools import tools_text
from tokend.text.prompts.renderers.harmony.turns import Dialogue, Turn, instructions_turn
from tokend.text.tasks import Encoded, EncodeOptions


class HarmonyEncoder:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._model, self._limits = model, limits
        ids = {token.content: token.id for token in model.added_tokens}
        self._controls = {control: pack_ids([ids[control.value]]) for control in Control}

    def encode(self, dialogue: Dialogue, options: EncodeOptions, return_text: bool, threads: int) -> Encoded:
        turns = [*self._opening(dialogue), *_without_old_analysis(dialogue.turns)]
        pieces = [piece for turn in turns for piece in _pieces(turn)] + [Control.START, "assistant"]
        texts = {piece: piece.encode() for piece in pieces if isinstance(piece, str)}
        prompt = b"".join(
            [texts[piece] if isinstance(piece, str) else piece.value.encode() for piece in pieces]
        )
        self._check_size(len(prompt))
        results = self._model.backend.encode(
            list(texts.values()), add_special_tokens=False, split_special_tokens=True, threads=threads
        )
        ids_of = self._controls | dict(zip(texts, map(checked, results), strict=True))
        ids = b"".join([ids_of[piece] for piece in pieces])
        options = structs.replace(options, add_special_tokens=False)
        encoded = checked(self._model.apply_options(prompt, ids, options))
        encoded.text, encoded.text_bytes = prompt if return_text else b"", len(prompt)
        return encoded

    def _opening(self, dialogue: Dialogue) -> Iterator[Turn]:
        today = self._model.render_settings.date or date.today().isoformat()
        functions, instructions = dialogue.functions, dialogue.instructions
        yield Turn("system", [system_text(today, dialogue.reasoning_effort, bool(functions))])
        if instructions or dialogue.has_tools:
            sections = [] if instructions is None else instructions_turn(instructions).texts
            if functions:
                sections.append(tools_text(functions, self._check_size))
            yield Turn("developer", ["\n\n".join(sections)])

    def _check_size(self, size: int) -> None:
        self._limits.check("max_render_bytes", size, "a rendered chat of {} bytes or more")


def system_text(today: str, effort: str | None, has_functions: bool) -> str:
    if effort not in (None, "low", "medium", "high"):
        raise BadField("reasoning_effort", f"cannot be {effort!r} for Harmony; use low, medium or high")
    return (
        "You are ChatGPT, a large language model trained by OpenAI.\n"
        f"Knowledge cutoff: 2024-06\nCurrent date: {today}\n\nReasoning: {effort or 'medium'}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
        + ("\nCalls to these tools must go to the commentary channel: 'functions'." if has_functions else "")
    )


def _without_old_analysis(turns: list[Turn]) -> list[Turn]:
    """Reasoning is dropped once a final answer has followed it."""
    last = max((index for index, turn in enumerate(turns) if turn.channel == "final"), default=0)
    return [turn for turn in turns[:last] if turn.channel != "analysis"] + turns[last:]


def _pieces(turn: Turn) -> Iterator[str | Control]:
    is_call = turn.author == "assistant" and turn.recipient is not None
    if is_call:
        # vLLM keeps the header of the format's first version here, which the library no longer writes.
        yield from (
            Control.START,
            f"assistant to={turn.recipient}",
            Control.CHANNEL,
            f"{turn.channel} json",
        )
    else:
        yield from (Control.START, turn.author)
        if turn.channel:
            yield from (Control.CHANNEL, turn.channel)
        if turn.recipient:
            yield f" to={turn.recipient}"
    yield from (Control.MESSAGE, *turn.texts, Control.CALL if is_call else Control.END)
