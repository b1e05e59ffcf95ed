"""Mistral's models with a tekken.json, whose chats the makers' library lays out."""
