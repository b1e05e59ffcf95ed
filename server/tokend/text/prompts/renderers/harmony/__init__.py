"""gpt-oss, whose chats vLLM renders in the Harmony format and not by a template. Start at harmony.py."""
