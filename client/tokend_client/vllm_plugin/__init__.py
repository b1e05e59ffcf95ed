"""The vLLM plugin: `TOKEND_ADDRESS=... vllm serve MODEL --tokenizer-mode tokend`.

renderer.py hooks into vLLM, and is the only module that imports it. offloader.py sends a prompt to tokend or
leaves it to vLLM, agreement.py says which prompts tokend encodes exactly as vLLM does, and settings.py reads
the environment. sandbox.py makes chat templates cheaper.
"""

from importlib import import_module

MODE = "tokend"


def register() -> None:
    """Every vLLM process runs this. It gives only names, which vLLM imports if the mode is chosen."""
    module = f"{__name__}.renderer"
    import_module("vllm.tokenizers.registry").TokenizerRegistry.register(MODE, module, "StockTokenizer")
    import_module("vllm.renderers.registry").RENDERER_REGISTRY.register(MODE, module, "TokendRenderer")
