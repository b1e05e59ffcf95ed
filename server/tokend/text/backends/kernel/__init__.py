"""The fast backend for BPE: the Python side of server/kernel."""
