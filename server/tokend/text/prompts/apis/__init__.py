"""A request body of one of vLLM's APIs in, the ids that vLLM would use out. Start at encoder.py."""
