"""Renders a chat as Harmony messages.

Harmony encodes each text apart, as plain text. So a marker in a message never becomes a control token.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from enum import Enum

from tokend.errors import BadField
from tokend.text.model import Model
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.renderer import RenderedPrompt, Renderer
from tokend.text.prompts.renderers.harmony.dialogue import (
    Dialogue,
    HarmonyTurn,
    instructions_turn,
    of_input,
    of_messages,
)
from tokend.text.prompts.renderers.harmony.tools import tools_text
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.prompts.reuse.memo import Memo

# The pieces and the text before a turn's content, and those after it.
_Frame = tuple[list[int | bytes], bytes, list[int | bytes], bytes]


class Control(Enum):
    START = "<|start|>"
    CHANNEL = "<|channel|>"
    MESSAGE = "<|message|>"
    END = "<|end|>"
    CALL = "<|call|>"


def default_mode(model: Model) -> str:
    """vLLM goes by config.json. Without that file, the vocabulary tells."""
    added = {token.content for token in model.added_tokens}
    is_harmony = model.model_type in ("gpt_oss", "") and all(control.value in added for control in Control)
    return "harmony" if is_harmony else ""


class HarmonyRenderer(Renderer):
    reads_items = overlooks_options = tokenizes_reasoning_content = True
    lowest_effort = "low"

    def __init__(self, model: Model, limits: RequestLimits) -> None:
        super().__init__(model, limits)
        ids = {token.content: token.id for token in model.added_tokens}
        self._ids = {control: ids[control.value] for control in Control}
        self._reply = self._written([Control.START, "assistant"])

    def render(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        dialogue = of_input(chat.items) if chat.items else of_messages(chat)
        pieces: list[int | bytes] = []
        texts: list[bytes] = []
        frames: dict[tuple[str, str | None, str | None], _Frame] = {}
        turns = [*self._opening(dialogue, budget, chat.memo), *_without_old_analysis(dialogue.turns)]
        given = [text for turn in turns for text in turn.texts]
        encoded, done = chat.memo.extend(str.encode, given, lambda at: list(map(str.encode, given[at:]))), 0
        for turn in turns:
            if (kind := (turn.author, turn.channel, turn.recipient)) not in frames:
                *opening, closing = _frame(turn)
                frames[kind] = *self._written(opening), *self._written([closing])
            header, header_text, end, end_text = frames[kind]
            content = encoded[done : (done := done + len(turn.texts))]
            pieces += *header, *content, *end
            texts += header_text, *content, end_text
        pieces += self._reply[0]
        text = b"".join([*texts, self._reply[1]])
        budget.check_size(len(text))
        return RenderedPrompt(text, pieces)

    def _written(self, parts: Sequence[str | Control]) -> tuple[list[int | bytes], bytes]:
        """As pieces, and as text."""
        text = "".join([part if isinstance(part, str) else part.value for part in parts])
        return [part.encode() if isinstance(part, str) else self._ids[part] for part in parts], text.encode()

    def _opening(self, dialogue: Dialogue, budget: Budget, memo: Memo) -> Iterator[HarmonyTurn]:
        today = self.model.render_settings.date or date.today().isoformat()
        functions, instructions = dialogue.functions, dialogue.instructions
        yield HarmonyTurn("system", [system_text(today, dialogue.reasoning_effort, bool(functions))])
        if instructions or dialogue.has_tools:
            sections = [] if instructions is None else instructions_turn(instructions).texts
            if functions:
                sections.append(
                    memo.once(tools_text, functions, lambda: tools_text(functions, budget.check_size))
                )
            yield HarmonyTurn("developer", ["\n\n".join(sections)])


def system_text(today: str, effort: str | None, has_functions: bool) -> str:
    if effort not in (None, "low", "medium", "high"):
        raise BadField("reasoning_effort", f"cannot be {effort!r} for Harmony; use low, medium or high")
    return (
        "You are ChatGPT, a large language model trained by OpenAI.\n"
        f"Knowledge cutoff: 2024-06\nCurrent date: {today}\n\nReasoning: {effort or 'medium'}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
        + ("\nCalls to these tools must go to the commentary channel: 'functions'." if has_functions else "")
    )


def _without_old_analysis(turns: list[HarmonyTurn]) -> list[HarmonyTurn]:
    """Reasoning is dropped once a final answer has followed it."""
    last = max((index for index, turn in enumerate(turns) if turn.channel == "final"), default=0)
    return [turn for turn in turns[:last] if turn.channel != "analysis"] + turns[last:]


def _frame(turn: HarmonyTurn) -> Iterator[str | Control]:
    """All but its texts, which go before the last."""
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
    yield from (Control.MESSAGE, Control.CALL if is_call else Control.END)
