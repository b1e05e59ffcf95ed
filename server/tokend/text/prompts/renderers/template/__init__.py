"""Chat templates. Start at like_transformers.py."""
