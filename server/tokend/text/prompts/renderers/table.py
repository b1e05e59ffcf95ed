"""Which renderer a model's request bodies get."""

from tokend.text.model import Model
from tokend.text.prompts.renderer import NoRenderer, Renderer
from tokend.text.prompts.renderers.harmony.harmony import HarmonyRenderer, default_mode
from tokend.text.prompts.renderers.template.like_vllm import VllmTemplateRenderer

# By vLLM's tokenizer mode.
RENDERERS: dict[str, type[Renderer]] = {
    "": VllmTemplateRenderer,
    "harmony": HarmonyRenderer,
}


def renderer_for(model: Model) -> type[Renderer]:
    return RENDERERS.get(model.tokenizer_mode or default_mode(model), NoRenderer)
