"""What is compared: a model, how both servers are set up, the requests, and the fields of the replies."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import tokend
from conformance.cases import Case, any_chat, any_request, deepseek, images, mistral, openai
from conformance.cases.context import CONTEXT_LENGTH, near_the_context_length
from conformance.cases.known import KNOWN
from conformance.cases.values import Json

BUILD = Path(__file__).parent.parent / "build" / "conformance"
# Harmony's system message has the date.
DATE = "2026-01-15"

_TEMPLATES = Path(__file__).parent / "templates"
_HUB = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 131072}
_MIRROR = (_TEMPLATES / "mirror.jinja").read_text()
_SAVED_ON_WINDOWS = "\ufeff" + _MIRROR.replace("\n", "\r\n")
_DEMO = Path(tokend.__file__).parent / "demo"
# Each is the demo or another model, with some files replaced, or given more keys.
_EDITED: dict[str, tuple[str | Path, dict[str, str | Json]]] = {
    "demo": (_DEMO, {"config.json": _LLAMA}),
    "short": (
        _DEMO,
        {
            "config.json": _LLAMA | {"max_position_embeddings": CONTEXT_LENGTH},
            "tokenizer_config.json": {"model_max_length": 131072},
        },
    ),
    "template_files": (
        _DEMO,
        {
            "config.json": _LLAMA,
            "chat_template.jinja": _SAVED_ON_WINDOWS,
            "additional_chat_templates/tool_use.jinja": f"With tools: {_MIRROR}",
            "tokenizer_config.json": {
                "clean_up_tokenization_spaces": True,
                "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
            },
            # Only a processor reads it, and this model has none.
            "chat_template.json": {"chat_template": f"Unused: {_MIRROR}"},
        },
    ),
    "processor": ("qwen3vl", {"chat_template.json": {"chat_template": f"Processor: {_MIRROR}"}}),
    **{
        f"deepseek{version}": (
            "deepseek4",
            {
                "config.json": {
                    "architectures": [f"DeepseekV{version}ForCausalLM"],
                    "model_type": f"deepseek_v{version}",
                }
            },
        )
        for version in (32, 41)
    },
    **{
        f"tekken{version}": ("tekken", {"tekken.json": mistral.later_tekken(version)})
        for version in (7, 11, 15)
    },
    # Like Mistral's own repositories, it also has files that vLLM passes over.
    "tekken13": (
        "tekken",
        {
            "tekken.json": mistral.later_tekken(13),
            "tokenizer.json": (_DEMO / "tokenizer.json").read_text(),
            "chat_template.jinja": _MIRROR,
            "params.json": {"dim": 64, "n_layers": 1, "n_heads": 2, "n_kv_heads": 2, "head_dim": 32}
            | {"hidden_dim": 64, "vocab_size": 8192, "dtype": "bfloat16", "max_position_embeddings": 50000},
        },
    ),
}


class MissingModel(Exception):
    pass


@dataclass(frozen=True)
class Suite:
    name: str
    # A name in _EDITED or in _HUB, or a folder in $TOKEND_TEST_TOKENIZERS.
    model: str
    make_case: Callable[[Random], Case] = any_request
    count: int = 700
    # Paths into a reply, such as "features.mm_hashes". One that is absent counts as null.
    # With "status" among them, tokend must also refuse what vLLM refuses.
    fields: Sequence[str] = ("token_ids", "tokens", "max_model_len")
    tokend_flags: Sequence[str] = ()
    # Suites with the same model and the same of these share one vLLM.
    vllm_flags: Sequence[str] = ("--tool-call-parser", "hermes")
    template: Path | None = None
    # Flags that both servers have, by argparse's name. vLLM takes these, and `template`, with no restart.
    shared_flags: Mapping[str, Any] = field(default_factory=dict)
    # After the generated ones.
    fixed_cases: Sequence[Case] = ()

    def cases(self) -> list[Case]:
        generated = [self.make_case(Random(f"{self.name} {index}")) for index in range(self.count)]
        return [*generated, *self.fixed_cases]

    def all_tokend_flags(self) -> tuple[str, ...]:
        shared = [
            f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in self.shared_flags.items()
        ]
        return (*self.tokend_flags, *shared, "--system-start-date", DATE)


def _image_suite(model: str, chats: images.ImageChats, parser: str = "hermes") -> Suite:
    fields = ("token_ids", "tokens", "token_offsets", "features.mm_hashes", "features.mm_placeholders")
    vllm_flags = ("--tool-call-parser", parser)
    return Suite(f"{model}_images", model, chats, 250, fields, ("--mm-hash-model", model), vllm_flags)


def _own_code_suite(model: str, make_case: Callable[[Random], Case], count: int, parser: str) -> Suite:
    """For a model that vLLM renders without a template."""
    fields = ("token_ids", "tokens", "token_strs", "prompt", "max_model_len", "status")
    return Suite(model, model, make_case, count, fields, vllm_flags=("--tool-call-parser", parser))


SUITES = [
    Suite("gemma4", "gemma4", vllm_flags=("--tool-call-parser", "gemma4")),
    _image_suite("gemma4", images.GEMMA4, parser="gemma4"),
    # Its template refuses tool results, and roles that do not alternate.
    Suite("gemma3vision", "gemma3vision", count=1200),
    _image_suite("gemma3vision", images.GEMMA3),
    Suite("qwen3", "qwen3"),
    Suite("qwen3vl", "qwen3vl", fixed_cases=KNOWN),
    _image_suite("qwen3vl", images.QWEN_VL),
    Suite("gptoss", "gptoss", count=900, vllm_flags=("--tool-call-parser", "openai"), fixed_cases=KNOWN),
    *(_own_code_suite(f"deepseek{v}", deepseek.request, 900, f"deepseek_v{v}") for v in (32, 4, 41)),
    _own_code_suite("tekken", mistral.Requests(3), 900, "mistral"),
    *(_own_code_suite(f"tekken{v}", mistral.Requests(v), 300, "mistral") for v in (7, 11, 13, 15)),
    Suite("smollm2", "smollm2"),
    Suite("processor", "processor", any_chat, count=60),
    Suite("template_files", "template_files", any_chat, count=150),
    Suite("detokenize", "template_files", openai.detokenize, count=60, fields=("prompt",)),
    Suite("derived_length", "short", near_the_context_length, count=200),
    Suite(
        "max_model_len",
        "short",
        near_the_context_length,
        count=600,
        fields=("token_ids", "tokens", "max_model_len", "status"),
        # vLLM has the same length, from config.json.
        tokend_flags=("--max-model-len", str(CONTEXT_LENGTH)),
    ),
    Suite("mirror", "demo", count=400, template=_TEMPLATES / "mirror.jinja"),
    Suite("mirror_parts", "demo", count=400, template=_TEMPLATES / "mirror_parts.jinja"),
    Suite("windows_template", "demo", any_chat, count=20, template=_TEMPLATES / "saved_on_windows.jinja"),
    Suite(
        "flags",
        "demo",
        count=100,
        template=_TEMPLATES / "mirror.jinja",
        shared_flags={
            "chat_template_content_format": "openai",
            "default_chat_template_kwargs": {"enable_thinking": False, "extra": None, "thinking": "auto"},
        },
    ),
]


def template_suites(folder: Path) -> Iterator[Suite]:
    """Other people's templates, on the demo's small vocabulary."""
    for template in sorted(folder.glob("*.jinja")):
        yield Suite(f"trl-{template.stem}", "demo", any_chat, count=60, template=template)


def folder_of(model: str) -> Path:
    if model in _EDITED:
        return _edited(model)
    if model in _HUB:
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(_HUB[model], allow_patterns=["tokenizer*.json", "config.json"]))
        except OSError as error:
            raise MissingModel(f"the Hub is out of reach for {_HUB[model]}") from error
    folder = Path(os.environ.get("TOKEND_TEST_TOKENIZERS", ""), model)
    if not (folder / "config.json").exists():
        raise MissingModel(f"TOKEND_TEST_TOKENIZERS has no folder {model} with a config.json")
    return folder.absolute()


def _edited(model: str) -> Path:
    """Each file is replaced in one step, since tests run side by side."""
    original, changes = _EDITED[model]
    source = original if isinstance(original, Path) else folder_of(original)
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    for name, change in changes.items():
        text = (
            change
            if isinstance(change, str)
            else json.dumps(_merged(json.loads(files.get(name, "{}")), change))
        )
        files[name] = text.encode()
    for name, content in files.items():
        (path := BUILD / model / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := BUILD / f"draft.{os.getpid()}").write_bytes(content)
        draft.replace(path)
    return BUILD / model


def _merged(old: Json, new: Json) -> Json:
    inner = {key: old[key] | value for key, value in new.items() if isinstance(old.get(key), dict)}
    return old | new | inner
