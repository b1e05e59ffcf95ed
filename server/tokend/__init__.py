"""The tokend server. Its layers import only downwards: cli, process, transport, scheduling, text."""
