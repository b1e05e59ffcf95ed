"""The tokend server. Its layers import only downwards: process, transport, scheduling, text."""
