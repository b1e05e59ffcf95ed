"""The ways in which a chat becomes a prompt."""
