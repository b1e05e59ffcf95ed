"""Which renderer a model's request bodies get."""

from tokend.text.model import Model
from tokend.text.prompts.renderer import NoRenderer, Renderer
from tokend.text.prompts.renderers.deepseek.renderers import (
    DeepSeekV4Renderer,
    DeepSeekV32Renderer,
    DeepSeekV41Renderer,
)
from tokend.text.prompts.renderers.harmony.harmony import HarmonyRenderer, default_mode
from tokend.text.prompts.renderers.mistral.mistral import MistralRenderer
from tokend.text.prompts.renderers.template.like_vllm import VllmTemplateRenderer

# By vLLM's tokenizer mode.
RENDERERS: dict[str, type[Renderer]] = {
    "": VllmTemplateRenderer,
    "deepseek_v32": DeepSeekV32Renderer,
    "deepseek_v4": DeepSeekV4Renderer,
    "deepseek_v41": DeepSeekV41Renderer,
    "harmony": HarmonyRenderer,
    "mistral": MistralRenderer,
}


def renderer_for(model: Model) -> type[Renderer]:
    return RENDERERS.get(model.tokenizer_mode or default_mode(model), NoRenderer)
