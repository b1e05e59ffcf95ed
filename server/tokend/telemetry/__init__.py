"""Metrics, spans and the call log."""
