"""Runs in vLLM's environment: the embeddings that a folder's image processor gives images of each size.

It reads [[kwargs, width, height], ...] as JSON. Torch's "meta" tensors have a shape and no data.
"""

import json
import sys
from importlib import import_module
from typing import Any


def embeddings(processor: Any, kwargs: dict[str, Any], width: int, height: int) -> int | None:
    torch = import_module("torch")
    image = torch.empty((3, height, width), dtype=torch.uint8, device="meta")
    plain = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
    try:
        made = processor.image_processor([image], **plain, **kwargs)
    except ValueError:
        return None
    if "num_crops" in made:
        return int(processor.image_seq_length * (1 + made["num_crops"][0]))
    if "image_grid_thw" in made:
        return int(made["image_grid_thw"].prod() // processor.image_processor.merge_size**2)
    return int(made["num_soft_tokens_per_image"][0])


if __name__ == "__main__":
    loaded = import_module("transformers").AutoProcessor.from_pretrained(sys.argv[1])
    print(json.dumps([embeddings(loaded, *case) for case in json.load(sys.stdin)]))
