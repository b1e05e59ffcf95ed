"""The engine behind tokend: its settings, the requests forwarded to it, and the checks against it."""
