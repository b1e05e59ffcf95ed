"""Keeps control tokens in a caller's text from getting their ids. Start at escaper.py."""
