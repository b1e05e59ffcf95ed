"""Reuses the work on a chat for the next request that begins the same way. Start at memo.py."""
