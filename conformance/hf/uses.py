"""Runs beside `transformers` and torch: ADDRESS COUNT NAME=FOLDER..., where one name is smollm2."""

import contextlib
import io
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from conformance.hf.calls import differences, expected
from tokend_client.hf import RemoteTokenizer

transformers = import_module("transformers")

_PROMPTS = ["The capital of France is", "Grüße! 東京 🙂 One, two,"]
_CHAT = [{"role": "user", "content": "Name a colour."}]


def _streamed(tokenizer: Any, model: Any) -> str:
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    inputs = tokenizer(_PROMPTS[1], return_tensors="pt").to("cpu")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        model.generate(**inputs, streamer=streamer, max_new_tokens=8, do_sample=False)
    return output.getvalue()


def _split(tokenizer: Any, model: Any) -> Any:
    splitter = import_module("langchain_text_splitters").RecursiveCharacterTextSplitter
    text = (Path(__file__).parents[2] / "README.md").read_text()
    return splitter.from_huggingface_tokenizer(tokenizer, chunk_size=60, chunk_overlap=10).split_text(text)


def _generated(tokenizer: Any, model: Any) -> Any:
    generate = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    options = {"max_new_tokens": 8, "do_sample": False}
    return generate(_PROMPTS, batch_size=2, **options), generate(_CHAT, **options)


def _collated(tokenizer: Any, model: Any) -> Any:
    batch = transformers.DataCollatorWithPadding(tokenizer)([tokenizer(prompt) for prompt in _PROMPTS])
    return {name: rows.tolist() for name, rows in batch.items()}


def main(address: str, count: str, *sources: str) -> None:
    folders = dict(source.split("=", 1) for source in sources)
    failures = 0
    for name, folder in folders.items():
        theirs = expected("AutoTokenizer", folder, int(count), "pt")
        different, equal = differences(RemoteTokenizer(address, name), theirs, "pt")
        print(f"{name}: of {len(theirs)} calls, {equal} give equal values and {len(different)} differ")
        print(*different[:3], sep="\n", end="\n" * bool(different), flush=True)
        failures += bool(different) or equal < len(theirs) / 2

    model = transformers.AutoModelForCausalLM.from_pretrained(folders["smollm2"], dtype="float32")
    pair = RemoteTokenizer(address, "smollm2"), transformers.AutoTokenizer.from_pretrained(folders["smollm2"])
    uses = {"TextStreamer": _streamed, "LangChain": _split, "pipeline": _generated, "collator": _collated}
    for name, use in uses.items():
        remote, local = (use(tokenizer, model) for tokenizer in pair)
        print(f"{name}: {'the same' if remote == local else 'DIFFERENT'}: {remote!r:.300}", flush=True)
        failures += remote != local or not remote
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
