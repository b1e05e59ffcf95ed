"""Runs in the reference venv: answers pickled batches with the ids or the text of `tokenizers` 0.23."""

import os
import pickle
import sys
from array import array

import tokenizers


def encode(tokenizer, texts, add):
    """None for a text on which it panics."""
    try:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=add)
    except BaseException as error:
        if "AddedVocabulary bad split" not in str(error):
            raise
        return [None] if len(texts) == 1 else [encode(tokenizer, [text], add)[0] for text in texts]
    return [array("I", encoding.ids).tobytes() for encoding in encodings]


assert tokenizers.__version__.startswith("0.23")
os.environ |= {"TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"}
while sys.stdin.buffer.peek(1):
    message = pickle.load(sys.stdin.buffer)
    if isinstance(message, str):
        tokenizer = tokenizers.Tokenizer.from_str(message)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        continue
    if len(message) == 2:
        sequences, skip = message
        answer = [tokenizer.decode(array("I", ids).tolist(), skip).encode() for ids in sequences]
    else:
        texts, add, tokenizer.encode_special_tokens = message
        answer = encode(tokenizer, texts, add)
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.buffer.flush()
