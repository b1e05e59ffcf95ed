"""The models by name, each copied to a folder that every contender can load."""

import base64
import json
import shutil
from pathlib import Path

from tokend.text.backends.byte_level import token_to_bytes
from tokend.text.loading.sources import read_files
from tokend.text.spec import TOKENIZER

HEADLINE = "gemma4"
HUB = {
    "gemma4": "google/gemma-4-E2B-it",
    "gemma3": "google/gemma-3-1b-it",
    "qwen3": "Qwen/Qwen3-0.6B",
    "gptoss": "openai/gpt-oss-20b",
    "deepseek4": "deepseek-ai/DeepSeek-V4-Flash",
    "tekken": "mistralai/Mistral-Nemo-Instruct-2407",
    "gemma3vision": "google/gemma-3-4b-it",
    "qwen3vl": "Qwen/Qwen3-VL-2B-Instruct",
}
TITLES = {"gemma4": "Gemma 4", "qwen3": "Qwen 3", "gptoss": "gpt-oss"}

# vLLM insists on a config.json, which a copy of Gemma 3's tokenizer alone does not have.
_GEMMA3_CONFIG = {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "vocab_size": 262_208}


def copy_model(name: str, source: str, folder: Path) -> Path:
    """The copy's context is long enough for any prompt here."""
    files = read_files(source)
    if "config.json" not in files and name != "gemma3":
        raise SystemExit(f"{source} has no config.json, which vLLM needs")
    config = json.loads(files.get("config.json") or json.dumps(_GEMMA3_CONFIG))
    config.get("text_config", config)["max_position_embeddings"] = 1 << 22
    if name == "gptoss":
        files["o200k_base.tiktoken"] = _tiktoken_ranks(files[TOKENIZER])
    if "tekken.json" in files:
        files["consolidated.safetensors"] = b""  # Its name makes vLLM choose its Mistral mode.
    shutil.rmtree(folder, ignore_errors=True)
    for file, content in (files | {"config.json": json.dumps(config).encode()}).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(content)
    return folder


def _tiktoken_ranks(tokenizer: bytes) -> bytes:
    """The vocabulary as vllm-rs's Harmony library reads it. It would download the same bytes."""
    ranks = sorted((rank, token) for token, rank in json.loads(tokenizer)["model"]["vocab"].items())
    return b"".join(b"%s %d\n" % (base64.b64encode(token_to_bytes(token)), rank) for rank, token in ranks)
