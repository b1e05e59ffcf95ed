import pytest

from tests.serving import Server
from tests.tokenizer_files import folder


@pytest.fixture(scope="session")
def real_server():
    with Server(*(f"{name}={folder(name)}" for name in ("gemma4", "gemma3", "mistral"))) as server:
        yield server
