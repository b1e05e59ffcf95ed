"""The vLLM plugin: `TOKEND_ADDRESS=... vllm serve MODEL --tokenizer-mode tokend`.

modes.py finds the tokenizer and renderer that vLLM would have used, and renderer.py extends that renderer;
only those two import vLLM. offloader.py sends a prompt to tokend or leaves it to vLLM. agreement.py says
which texts tokend encodes exactly as vLLM does, and chats.py and chat_agreement.py say so for whole chats.
"""

from importlib import import_module

MODE = "tokend"


def register() -> None:
    """Every vLLM process runs this. It gives only names, which vLLM imports if the mode is chosen."""
    module = f"{__name__}.modes"
    import_module("vllm.tokenizers.registry").TokenizerRegistry.register(MODE, module, "StockTokenizer")
    import_module("vllm.renderers.registry").RENDERER_REGISTRY.register(MODE, module, "build_renderer")
