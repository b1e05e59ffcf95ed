"""`RemoteTokenizer`, for code that takes a Hugging Face tokenizer. It needs no `transformers`."""

from tokend_client.hf.tokenizer import RemoteTokenizer

__all__ = ["RemoteTokenizer"]
