"""The models that `tokend serve` was given, each with the flags that apply to it."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from tokend.cli.named_values import read_aliases, read_by_model, read_max_lengths
from tokend.errors import StartupError
from tokend.text.loading import load_model
from tokend.text.loading.sources import DEMO, Source, SourceFiles, local_files, read_source, read_text_file
from tokend.text.model import Model
from tokend.text.render_settings import RenderSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles(SourceFiles):
    # From --chat-template.
    template: str | None


class ModelArguments:
    def __init__(self, arguments: Sequence[str], flags: Mapping[str, Any]) -> None:
        self._flags = flags
        self.sources = [Source.parse(argument) for argument in arguments]
        names = [source.name for source in self.sources]
        [(name, uses)] = Counter(names).most_common(1)
        if uses > 1:
            raise StartupError(f"{uses} models are called '{name}'; give each its own name, as NAME=SOURCE")
        self._local = {source for source in self.sources if local_files(source.location)}
        self._templates = _template_paths(flags["chat_template"], names)
        self._aliases = read_aliases(flags["alias"], names)
        self._hash_models = read_by_model("--mm-hash-model", "MODEL", flags["mm_hash_model"], names)
        self._max_lengths = read_max_lengths(flags["max_model_len"], names)
        self._render_settings = RenderSettings(
            flags["default_chat_template_kwargs"] or {},
            flags["chat_template_content_format"],
            flags["system_start_date"],
            flags["mm_processor_kwargs"] or {},
        )

    def paths(self, source: Source) -> list[Path]:
        """The local files that `read` would read now."""
        return list(filter(None, [*local_files(source.location), self._templates.get(source.name)]))

    def read(self, source: Source) -> ModelFiles:
        # Or a relative path that has gone would be taken for a Hub id.
        if source in self._local and not local_files(source.location):
            raise StartupError(f"{source.location} no longer has a tokenizer; put its files back")
        template = self._templates.get(source.name)
        text = read_text_file(template, keep_bom=True) if template else None
        return ModelFiles(**vars(read_source(source.location)), template=text)

    def load(self, source: Source, read: ModelFiles | None = None) -> Model:
        read = read or self.read(source)
        model = load_model(
            source,
            self._flags["engine"],
            read.template,
            like_transformers=self._flags["like_transformers"],
            render_settings=structs.replace(
                self._render_settings, max_model_len=self._max_lengths.get(source.name)
            ),
            read=read,
            escape_content=self._flags["escape_content"],
            mm_hash_model=self._hash_models.get(source.name),
        )
        about = {"model": model.name, "engine": model.backend.name, "reason": model.backend_reason}
        logger.info("loaded", extra={**about, "fingerprint": model.fingerprint})
        if source.location == DEMO:
            logger.warning(
                "this is the demo tokenizer, whose ids fit no real model; "
                "serve a real one with: tokend serve HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        return replace(model, aliases=self._aliases[model.name])


def _template_paths(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Path]:
    """By model, for those that have one."""
    paths = {}
    for argument in arguments:
        name, _, path = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        if name and name not in names:
            raise StartupError(f"--chat-template names the model '{name}'; choose from: {', '.join(names)}")
        paths[name] = Path(path)
    return {name: found for name in names if (found := paths.get(name, paths.get("")))}
