"""The fast engine for SentencePiece-style BPE: the Python side of server/kernel."""
