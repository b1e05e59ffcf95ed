"""Compares the ids of a running tokend with an engine's, and explains where they part."""
