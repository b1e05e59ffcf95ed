"""Generated from proto/tokend/v1/tokenizer.proto by `make proto`."""
