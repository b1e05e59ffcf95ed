"""What tokend knows of an engine, and where that is more than it can match."""

import re

from msgspec import Struct

from tokend.text.loading.sources import SourceFiles
from tokend.text.prompts.sampling.reply_settings import ReplySettings
from tokend.text.spec import Json

# Flags of the render fingerprint that tokend takes over, or that `difference` and `sensitive_bodies` weigh.
_UNDERSTOOD = {
    "chat_template", "chat_template_fallback", "chat_template_content_format", "default_chat_template_kwargs",
    "reasoning_parser", "mm_processor_kwargs", "max_model_len", "trust_request_chat_template",
    "tokenizer_mode", "config_format", "trust_remote_code", "hf_overrides",
    "anthropic_disabled_thinking_effort", "video_pruning_rate", "video_pruning_method",
}  # fmt: skip
_IMAGES = rb'"(?:image_url|input_image|image)"'
# Flags that tokend does not have, each with a sign of the only bodies that it changes.
_SENSITIVE = {
    "reasoning_effort_map": rb'"(?:reasoning_effort|effort|disabled|between_tools)"',
    "exclude_tools_when_tool_choice_none": rb'"tool_choice"\s*:\s*(?:\{[^{}]*)?"none"',
    "media_io_kwargs": _IMAGES,
    "language_model_only": _IMAGES,
    "interleave_mm_strings": _IMAGES,
}
# These change the context length at most, which the engine states.
_HARMLESS_OVERRIDES = {"max_position_embeddings", "rope_parameters", "rope_scaling", "rope_theta"}


class EngineSettings(Struct, frozen=True):
    # Its served names, and then its LoRA adapters'.
    names: tuple[str, ...]
    # Its model argument.
    root: str
    max_model_len: int | None
    # Of its render fingerprint. The rest is learnt only from an engine that has one.
    manifest: Json | None = None
    renderer: str = ""
    replies: ReplySettings | None = None
    # Harmony's date, if it is not today's.
    date: str | None = None
    takes_mm_kwargs: bool = False
    # Whether it chooses the effort for Anthropic's disabled thinking by itself, as tokend does.
    derives_lowest_effort: bool = True

    @property
    def flags(self) -> Json:
        return self.manifest["flags"] if self.manifest else {}

    def difference(self, source: SourceFiles, renderer: str) -> str:
        """Why none of tokend's answers from these files can be trusted to be the engine's, or ""."""
        if self.manifest is None:
            return "the engine has no render fingerprint that tokend can read"
        if source.hashes is None:
            return "the Hub cache lacks files that the engine's hashes cover"
        theirs, flags = self.manifest["files"], self.flags
        if files := [name for name in theirs | source.hashes if theirs.get(name) != source.hashes.get(name)]:
            return f"these files differ from the engine's: {', '.join(sorted(files))}"
        if self.renderer != renderer or flags.get("tokenizer_mode") == "slow":
            return f"the engine's renderer is {self.renderer}, in the mode {flags.get('tokenizer_mode')}"
        names_code = (b'"AutoTokenizer"', b'"AutoProcessor"', b'"AutoImageProcessor"')
        configs = [content for name, content in source.files.items() if name.endswith("config.json")]
        if flags.get("trust_remote_code") and any(name in each for name in names_code for each in configs):
            return "the engine runs the model's own tokenizer or processor (--trust-remote-code)"
        unknown = [
            name for name, value in flags.items() if value and name not in _UNDERSTOOD | _SENSITIVE.keys()
        ]
        if not _HARMLESS_OVERRIDES.issuperset(flags.get("hf_overrides") or ()):
            unknown.append("hf_overrides")
        return f"tokend cannot match the engine's {', '.join(unknown)}" if unknown else ""

    def sensitive_bodies(self) -> re.Pattern[bytes] | None:
        """Finds the bodies that only the engine can answer. It may find too many, which costs only time."""
        signs = {sign for name, sign in _SENSITIVE.items() if self.flags.get(name)}
        if not self.derives_lowest_effort:
            signs.add(rb'"(?:disabled|between_tools)"')
        return re.compile(b"|".join(sorted(signs))) if signs else None
