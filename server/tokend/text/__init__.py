"""Tokenizers and everything done with them. No sockets, no asyncio, no protobuf."""
