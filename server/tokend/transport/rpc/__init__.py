"""The gRPC front end: tokend.v1.Tokenizer, with standard health and reflection."""
