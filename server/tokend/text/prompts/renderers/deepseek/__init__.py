"""DeepSeek V3.2, V4 and V4.1, which have no chat template."""
