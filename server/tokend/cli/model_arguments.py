"""The models that `tokend serve` was given, each with the flags that apply to it."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from tokend.cli.named_values import read_aliases, read_by_model, read_max_lengths
from tokend.errors import StartupError
from tokend.text.loading import load_model
from tokend.text.loading.sources import DEMO, Source, SourceFiles, local_files, read_source, read_text_file
from tokend.text.model import Model
from tokend.text.prompts.sampling.tool_parsers import effects_of
from tokend.text.render_settings import RenderSettings
from tokend.upstream.engine_settings import EngineSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles(SourceFiles):
    # From --chat-template, with its line ends as they are stored.
    template: str | None


class ModelSettings(Struct, frozen=True):
    """What a model is loaded with: its flags, and then whatever its engine has."""

    render: RenderSettings
    template: str | None
    hash_model: str | None
    aliases: tuple[str, ...]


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

    def is_from_hub(self, source: Source) -> bool:
        return source not in self._local and source.location != DEMO

    def paths(self, source: Source) -> list[Path]:
        """The local files that `read` would read now."""
        return list(filter(None, [*local_files(source.location), self._templates.get(source.name)]))

    def read(self, source: Source) -> ModelFiles:
        # Or a relative path that has gone would be taken for a Hub id.
        if source in self._local and not local_files(source.location):
            raise StartupError(f"{source.location} no longer has a tokenizer; put its files back")
        template = self._templates.get(source.name)
        text = _stored_text(template) if template else None
        return ModelFiles(**vars(read_source(source.location)), template=text)

    def settings(
        self, source: Source, read: ModelFiles, engines: Mapping[str, EngineSettings]
    ) -> ModelSettings:
        """`engines` is by the model's name. Raises StartupError if a flag contradicts this model's."""
        flags, name = self._flags, source.name
        render = RenderSettings(
            flags["default_chat_template_kwargs"] or {},
            flags["chat_template_content_format"],
            flags["system_start_date"],
            flags["mm_processor_kwargs"] or {},
            self._max_lengths.get(name),
        )
        own = ModelSettings(render, _with_lf(read.template), self._hash_models.get(name), self._aliases[name])
        if name not in engines:
            return own
        # A name goes to the first model whose engine has it.
        taken = {*self._aliases, *chain(*self._aliases.values())}
        taken.update(*(engines[other].names for other in takewhile(name.__ne__, engines)))
        aliases = (*own.aliases, *(each for each in engines[name].names if each not in taken))
        return _following(engines[name], structs.replace(own, aliases=aliases), flags)

    def load(self, source: Source, read: ModelFiles, settings: ModelSettings) -> Model:
        model = load_model(
            source,
            self._flags["engine"],
            settings.template,
            like_transformers=self._flags["like_transformers"],
            render_settings=settings.render,
            read=read,
            escape_content=self._flags["escape_content"],
            mm_hash_model=settings.hash_model,
        )
        about = {"model": model.name, "engine": model.backend.name, "reason": model.backend_reason}
        logger.info("loaded", extra={**about, "fingerprint": model.fingerprint})
        if source.location == DEMO:
            logger.warning(
                "this is the demo tokenizer, whose ids fit no real model; "
                "serve a real one with: tokend serve HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        return replace(model, aliases=settings.aliases)


def _stored_text(path: Path) -> str:
    """vLLM's render fingerprint has a template's own line ends."""
    text = read_text_file(path, keep_bom=True)
    return path.read_bytes().decode() if path.is_file() else text  # A pipe can be read only once.


def _with_lf(template: str | None) -> str | None:
    return template and re.sub(r"\r\n?", "\n", template)


def _following(engine: EngineSettings, own: ModelSettings, flags: Mapping[str, Any]) -> ModelSettings:
    """The engine's settings count as the same flags would, in the fingerprint too."""
    if engine.manifest is None or engine.replies is None:
        return own
    theirs = engine.flags
    render = RenderSettings(
        theirs.get("default_chat_template_kwargs") or {},
        theirs.get("chat_template_content_format", "auto"),
        engine.date,
        theirs.get("mm_processor_kwargs") or {},
        engine.max_model_len,
    )
    template = _with_lf(theirs.get("chat_template") or theirs.get("chat_template_fallback"))
    # Its manifest has a length only if it takes media.
    hash_model = engine.root if theirs.get("max_model_len") else own.hash_model
    day = engine.date or (date.today().isoformat() if engine.renderer == "harmony" else own.render.date)
    pairs = {
        "--default-chat-template-kwargs": (own.render.template_args, render.template_args),
        "--chat-template-content-format": (
            own.render.content_format.removesuffix("auto"),
            render.content_format,
        ),
        "--system-start-date": (own.render.date, day),
        "--mm-processor-kwargs": (own.render.mm_processor_kwargs, render.mm_processor_kwargs),
        "--max-model-len": (own.render.max_model_len, render.max_model_len),
        "--chat-template": (own.template, template),
        "--mm-hash-model": (own.hash_model, hash_model),
        "--reasoning-parser": (flags["reasoning_parser"], engine.replies.reasoning_parser),
    }
    for flag, (given, learnt) in pairs.items():
        if given and given != learnt:
            raise StartupError(f"{flag} contradicts the engine, which has {learnt!r:.80}; leave the flag out")
    if parser := flags["tool_call_parser"]:
        named = effects_of(parser, engine.replies.reasoning_parser, engine.renderer == "harmony")
        if "auto" in named.overrides and named.overrides["auto"] != engine.replies.effects.overrides.get(
            "auto"
        ):
            raise StartupError("--tool-call-parser contradicts the engine's replies; leave the flag out")
    return ModelSettings(render, template, hash_model, own.aliases)


def _template_paths(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Path]:
    """By model, for those that have one."""
    paths = {}
    for argument in arguments:
        name, _, path = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        if name and name not in names:
            raise StartupError(f"--chat-template names the model '{name}'; choose from: {', '.join(names)}")
        paths[name] = Path(path)
    return {name: found for name in names if (found := paths.get(name, paths.get("")))}
