"""A source in, a Model out. Everything that reads a file or the network happens here, in no worker."""

from tokend.text.loading.load import load_model

__all__ = ["load_model"]
