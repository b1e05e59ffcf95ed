"""The HTTP front end: health, metrics, and the tokenizer routes of vLLM."""
