"""Chat in, ids out. Start at encoder.py."""

from tokend.text.chat.encoder import DEFAULT_MAX_RENDER_BYTES, ChatEncoder
from tokend.text.chat.history import HistoryCache

__all__ = ["DEFAULT_MAX_RENDER_BYTES", "ChatEncoder", "HistoryCache"]
