"""Chat in, ids out. Start at encoder.py."""

from tokend.text.prompts.renderers.template.encoder import DEFAULT_MAX_RENDER_BYTES, ChatEncoder

__all__ = ["DEFAULT_MAX_RENDER_BYTES", "ChatEncoder"]
