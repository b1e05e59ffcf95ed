"""The demo tokenizer with each family's image tokens and configs, to test images on any machine."""

import json

from tests.tokenizer_files import DEMO, edited_copy

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end_of_turn>\n{% endfor %}"
)
# By model_type: the image processor, the placeholder, and the other tokens.
FAMILIES = {
    "gemma3": ("Gemma3", "<start_of_image>", ["<end_of_image>", "<image_soft_token>", "\n\n\n\n"]),
    "gemma4": ("Gemma4", "<|image|>", ["<|image>", "<image|>"]),
    "qwen2_vl": ("Qwen2VL", "<|image_pad|>", []),
}


def vision_model(target, model_type):
    processor, placeholder, others = FAMILIES[model_type]
    tokenizer = json.loads((DEMO / "tokenizer.json").read_bytes())
    added = tokenizer["added_tokens"]
    first = 1 + max(*tokenizer["model"]["vocab"].values(), *(token["id"] for token in added))
    for number, text in enumerate([placeholder, *others], first):
        added.append(added[0] | {"id": number, "content": text, "special": not text.isspace()})
    edited_copy(target, tokenizer={"added_tokens": added})
    (target / "chat_template.jinja").write_text(_TEMPLATE.replace("IMAGE", placeholder))
    (target / "config.json").write_text(json.dumps({"model_type": model_type}))
    config = {"image_processor_type": f"{processor}ImageProcessor"}
    (target / "preprocessor_config.json").write_text(json.dumps(config))
    return target
