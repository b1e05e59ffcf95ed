"""The families whose images are served. A further one is a file here, and an entry in `_FAMILIES`."""

from importlib import import_module

from tokend.errors import InvalidInput, StartupError
from tokend.text.backends.interface import Backend
from tokend.text.image_family import Files, ImageFamily
from tokend.text.prompts.images.families.gemma3 import Gemma3
from tokend.text.prompts.images.families.gemma4 import Gemma4
from tokend.text.prompts.images.families.qwen_vl import QwenVl
from tokend.text.spec import Json, Spec

_FAMILIES: tuple[type[ImageFamily], ...] = (Gemma3, Gemma4, QwenVl)


def choose_family(spec: Spec, backend: Backend, default_kwargs: Json) -> ImageFamily | str:
    """Or else why the model's images are refused. Its text is served either way."""
    config = spec.processor_config.get("image_processor") or spec.preprocessor_config
    kind = str(config.get("image_processor_type") or "") if isinstance(config, dict) else ""
    if not kind:
        return "its files have no image processor's config; serve a folder with one, or send only text"
    # Other models borrow these image processors, and do other things with the result.
    for family in _FAMILIES:
        if kind.removesuffix("Fast") == family.image_processor_type and spec.model_type in family.model_types:
            return _load(
                family, Files(config, spec.processor_config, spec.model_config, backend), default_kwargs
            )
    return (
        f"tokend knows those of Gemma 3, Gemma 4 and Qwen-VL, and this is {kind} with the model_type "
        f"{spec.model_type!r} in config.json; send this chat to the engine"
    )


def _load(kind: type[ImageFamily], files: Files, default_kwargs: Json) -> ImageFamily | str:
    try:
        # Now, so that the workers share them.
        import_module("tokend.text.prompts.images.files")
    except ImportError:
        return 'the server lacks the packages for them; run: pip install "tokend[images]"'
    try:
        if files.image_processor.get("do_resize") is False:
            raise InvalidInput("turns do_resize off, which tokend does not implement")
        family = kind.load(files)
    except InvalidInput as error:
        return f"its processor config {error}; send this chat to the engine"
    try:
        return family.with_kwargs(default_kwargs)
    except InvalidInput as error:
        raise StartupError(f"--mm-processor-kwargs {error}") from None
