"""A model can start without chats, images or decode streams, but a reload must not take them from callers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tokend.errors import RequestError, StartupError
from tokend.scheduling.service import Catalog
from tokend.text.prompts.renderers.harmony.controls import uses_harmony
from tokend.text.tasks import Chat


def check_nothing_is_lost(old: Catalog, new: Catalog) -> None:
    for index, model in enumerate(new.models):
        if model is old.models[index]:
            continue
        before, after = _refusals(old, index), _refusals(new, index)
        for feature, refusal in after.items():
            if refusal and not before[feature]:
                raise StartupError(
                    f"{feature} work with {model.name} now, and would be refused ({refusal}); "
                    "mend the files, or restart the server if that is intended"
                )


def _refusals(catalog: Catalog, index: int) -> dict[str, str]:
    """Why each feature is refused, or "" if it works. Nothing is encoded: a backend may start a thread."""
    model, render = catalog.models[index], catalog.chat_encoders[index].render
    refusals = {name: _refusal(partial(render, chat)) for name, chat in _sample_chats().items()}
    if model.tokenizer_mode:
        bodies = f"vLLM renders them with its own code, in the mode {model.tokenizer_mode}"
    else:
        bodies = "" if uses_harmony(model) else refusals["chats"]
    return refusals | {
        "request bodies": bodies,
        "images": model.image_family if isinstance(model.image_family, str) else "",
        "decode streams": _refusal(partial(catalog.detokenizers[index].open, skip_special_tokens=True)),
    }


def _sample_chats() -> dict[str, Chat]:
    def turns(*roles: str) -> list[Any]:
        return [{"role": role, "content": "Hello"} for role in roles]

    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
    function = {"name": "weather", "description": "Gives the weather.", "parameters": parameters}
    return {
        "chats": Chat(turns("user")),
        "chats of several turns": Chat(turns("user", "assistant", "user")),
        "chats with a system message": Chat(turns("system", "user")),
        "chats with tools": Chat(turns("user"), [{"type": "function", "function": function}]),
    }


def _refusal(attempt: Callable[[], object]) -> str:
    try:
        attempt()
    except RequestError as error:
        return error.detail
    return ""
