import pickle
import subprocess
from pathlib import Path

import pytest

from tests.tokenizer_files import provided
from tokend.text.spec import TOKENIZER


class OldLibrary:
    """`tokenizers` 0.23, which engines run, as a backend."""

    def __init__(self, process):
        self._process = process

    def load(self, spec):
        self._send(spec.files[TOKENIZER].decode())
        return self

    def encode(self, texts, *, add_special_tokens, split_special_tokens, threads):
        self._send(([text.decode() for text in texts], add_special_tokens, split_special_tokens))
        return pickle.load(self._process.stdout)

    def decode(self, sequences, *, skip_special_tokens):
        self._send((sequences, skip_special_tokens))
        return pickle.load(self._process.stdout)

    def _send(self, message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()


@pytest.fixture(scope="module")
def old_library():
    command = [provided("TOKEND_TEST_REFERENCE_PYTHON"), Path(__file__).parent / "agreement/old_library.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield OldLibrary(process)
        finally:
            process.kill()


@pytest.fixture(params=["1.0", "0.23"])
def oracle(request):
    """None for the server's own library, which stands in for the other only where the two agree."""
    return request.getfixturevalue("old_library") if request.param == "0.23" else None
