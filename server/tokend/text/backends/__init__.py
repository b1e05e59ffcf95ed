"""Text to ids and back: the kernel, or the `tokenizers` library. Start at interface.py."""
