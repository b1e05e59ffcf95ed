"""Byte-level BPE on the `fastokens` library, wherever it gives the ids of `tokenizers`."""
