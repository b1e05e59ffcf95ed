"""Runs in the reference venv: answers pickled batches with the ids of `tokenizers` 0.23."""

import os
import pickle
import sys
from array import array

import tokenizers

assert tokenizers.__version__.startswith("0.23")
os.environ["TOKENIZERS_PARALLELISM"] = "false"
tokenizer = tokenizers.Tokenizer.from_str(pickle.load(sys.stdin.buffer))
tokenizer.no_truncation()
tokenizer.no_padding()
while sys.stdin.buffer.peek(1):
    texts, add, tokenizer.encode_special_tokens = pickle.load(sys.stdin.buffer)
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=add)
    pickle.dump([array("I", encoding.ids).tobytes() for encoding in encodings], sys.stdout.buffer)
    sys.stdout.buffer.flush()
