"""Programs that run in a process of their own, some in a peer's venv, where tokend is not installed."""
