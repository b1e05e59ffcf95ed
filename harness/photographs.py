"""JPEGs that are as large, and as slow to decode, as photographs."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

_WIDTH, _HEIGHT = 1280, 720


def photograph(random: np.random.Generator) -> str:
    """A data URL. Noise at every scale compresses as a photograph does."""
    image = Image.fromarray(random.integers(40, 216, (3, 5, 3), np.uint8))
    for shrink, strength in ((64, 40), (16, 28), (4, 20), (2, 14), (1, 7)):
        width, height = _WIDTH // shrink, _HEIGHT // shrink
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.int16)
        noise = random.integers(-strength, strength + 1, (height, width, 1), np.int16)
        image = Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def chat_about(urls: Sequence[str], question: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for number, url in enumerate(urls, 1):
        # vLLM refuses Gemma 3's images with nothing between them.
        parts += [{"type": "text", "text": f"Photo {number}:"}]
        parts += [{"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
