"""Compares RemoteTokenizer with the real `transformers`."""
