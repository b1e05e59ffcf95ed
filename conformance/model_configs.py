"""Records the context length and the tokenizer mode that vLLM's ModelConfig gives generated folders."""

import json
import tempfile
from pathlib import Path
from random import Random

from conformance import engine
from conformance.answers import digest
from conformance.cases.model_folders import PLAIN, Folder, model_folder
from conformance.cases.values import Json

_RECORDING = Path(__file__).parent / "recordings" / "model_configs.json"


def folders() -> list[Folder]:
    return [model_folder(Random(f"model folder {index}")) for index in range(400)]


def recorded() -> Json:
    answers: Json = json.loads(_RECORDING.read_bytes())
    if (answers["vllm"], answers["cases"]) != (engine.VERSION, digest(folders())):
        raise ValueError("vLLM or the cases have changed; run: python -m conformance.model_configs")
    return answers


def record() -> None:
    generated = {str(index): folder for index, folder in enumerate(folders())}
    with tempfile.TemporaryDirectory() as directory:
        for name, files in (generated | {"plain": {"config.json": PLAIN}}).items():
            Path(directory, name).mkdir()
            for file, content in files.items():
                Path(directory, name, file).write_text(json.dumps(content))
        engine.run_module("conformance.vllm_model_configs", directory)
        answers = json.loads(Path(directory, "answers.json").read_bytes())
    modes = answers["architectures"]
    kept = {
        "vllm": engine.VERSION,
        "cases": digest(folders()),
        "modes": answers["modes"],
        # Each other architecture has the mode "hf".
        "architectures": {name: mode for name, mode in modes.items() if mode not in ("hf", None)},
        # vLLM wants more of these than a Llama's config.
        "unanswered": [name for name, mode in modes.items() if mode is None],
        "folders": [answers["folders"][name] for name in generated],
    }
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in kept.items()]
    _RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
