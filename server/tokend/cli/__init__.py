"""The `tokend` command. Start at main.py."""
