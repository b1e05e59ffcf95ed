"""Chat in, ids out. Start at encoder.py."""

from tokend.text.chat.encoder import DEFAULT_MAX_RENDER_BYTES, ChatEncoder
from tokend.text.chat.history import HistoryCache
from tokend.text.chat.template import choose_template

__all__ = ["DEFAULT_MAX_RENDER_BYTES", "ChatEncoder", "HistoryCache", "choose_template"]
