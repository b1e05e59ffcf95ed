"""The flags of vLLM's server that change its chats. They apply to request bodies, never to EncodeChat."""

import json
from typing import Any, Literal

from msgspec import Struct, structs

ContentFormatChoice = Literal["auto", "string", "openai"]


class RenderSettings(Struct, frozen=True):
    template_args: dict[str, Any] = {}
    content_format: ContentFormatChoice = "auto"
    # What Harmony's system message gives as today, if not the clock's date.
    date: str | None = None
    # These alone apply to EncodeChat too, since they describe the model.
    mm_processor_kwargs: dict[str, Any] = {}
    # Replaces the context length that the configs state.
    max_model_len: int | None = None

    def changes(self) -> list[str]:
        """For the fingerprint: each setting that is not the default."""
        defaults = structs.asdict(RenderSettings())
        given = structs.asdict(self).items()
        return [f"{name}={json.dumps(value)}" for name, value in given if value != defaults[name]]
