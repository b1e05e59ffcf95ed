"""Chat in, ids out. Start at encoder.py."""

from tokend.text.prompts.renderers.template.encoder import DEFAULT_MAX_RENDER_BYTES, ChatEncoder
from tokend.text.prompts.renderers.template.history import HistoryCache

__all__ = ["DEFAULT_MAX_RENDER_BYTES", "ChatEncoder", "HistoryCache"]
