"""Sends the same generated requests to tokend and to the real vLLM. Run it with `make conformance`."""
