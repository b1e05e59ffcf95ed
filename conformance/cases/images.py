"""Chats with images, in each API."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from conformance.cases.image_files import data_url
from conformance.cases.values import Case, Json, chance, some, text, weighted

_FILES = 300
_NEWLINES = ["a\n", "a\n\n", "a\n\n\n", "\nb", "\n\nb", "\n", "\n\n", "a\n\n\n\nb", ""]
# They leave images as they are.
_FOR_VIDEOS: list[Json] = [
    {"fps": 2},
    {"fps": 0.5, "do_sample_frames": True, "max_frames": 8},
    {"num_frames": 4},
]
_CALL = {"name": "screenshot", "arguments": "{}"}


@dataclass(frozen=True)
class ImageChats:
    # What a caller may type in a text.
    placeholder: str
    # Each costs vLLM a new processor, so there are few.
    processor_kwargs: Sequence[Json]
    has_tool_results: bool = True

    def __call__(self, random: Random) -> Case:
        apis = {self._chat: 6, self._tokenize: 1, self._messages: 2, self._responses: 2}
        path, body = weighted(random, apis)(random)
        body |= some(random, 0.35, mm_processor_kwargs=random.choice([*self.processor_kwargs, *_FOR_VIDEOS]))
        return Case(path, body | {"mm_payload": "none"})

    def _chat(self, random: Random) -> Case:
        def image() -> Json:
            url = {"url": _url(random), **some(random, 0.2, detail=random.choice(["low", "high"]))}
            return {"type": "image_url", "image_url": url, **_uuid(random)}

        messages = self._turns(random, "text", image)
        if self._calls_a_tool(random):
            call = {"id": "1", "type": "function", "function": _CALL}
            result = {"role": "tool", "tool_call_id": "1", "content": self._parts(random, "text", image)}
            messages += [{"role": "assistant", "tool_calls": [call]}, result]
        if chance(random, 0.2):
            messages.insert(0, {"role": "system", "content": self._text(random)})
        body = {"messages": messages} | some(random, 0.1, add_special_tokens=True, return_token_offsets=True)
        if chance(random, 0.2):
            body["truncate_prompt_tokens"] = random.choice([-1, 30, 80, 270, 275, 285, 290, 540, 560])
            body |= some(random, 0.7, truncation_side=random.choice(["left", "right"]))
        return Case("/v1/chat/completions/render", body)

    def _tokenize(self, random: Random) -> Case:
        return Case("/tokenize", {"messages": self._chat(random).body["messages"]})

    def _messages(self, random: Random) -> Case:
        def image() -> Json:
            media_type, _, data = (url := _url(random)).removeprefix("data:").partition(";base64,")
            inline = {"type": "base64", "media_type": media_type, "data": data}
            source = inline if chance(random, 0.8) else {"type": "url", "url": url}
            return {"type": "image", "source": source, **_uuid(random)}

        messages = self._turns(random, "text", image)
        if self._calls_a_tool(random):
            call = {"type": "tool_use", "id": "1", "name": _CALL["name"], "input": {}}
            result = {
                "type": "tool_result",
                "tool_use_id": "1",
                "content": self._parts(random, "text", image),
            }
            messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return Case("/v1/messages/render", {"messages": messages, "max_tokens": 1})

    def _responses(self, random: Random) -> Case:
        def image() -> Json:
            part = {"type": "input_image", "image_url": _url(random), **_uuid(random)}
            return part | some(random, 0.7, detail="auto")

        items = self._turns(random, "input_text", image)
        if self._calls_a_tool(random):
            output = self._parts(random, "input_text", image)
            items.append({"type": "function_call", "call_id": "1", **_CALL})
            items.append({"type": "function_call_output", "call_id": "1", "output": output})
        return Case("/v1/responses/render", {"input": items})

    def _calls_a_tool(self, random: Random) -> bool:
        return self.has_tool_results and chance(random, 0.25)

    def _turns(self, random: Random, text_type: str, image: Callable[[], Json]) -> list[Json]:
        turns: list[Json] = [{"role": "user", "content": self._parts(random, text_type, image)}]
        while chance(random, 0.25):
            turns.append({"role": "assistant", "content": self._text(random)})
            turns.append({"role": "user", "content": self._parts(random, text_type, image)})
        return turns

    def _parts(self, random: Random, text_type: str, image: Callable[[], Json]) -> list[Json]:
        parts = [image() for _ in range(weighted(random, {0: 0.5, 1: 6, 2: 2, 4: 0.5}))]
        parts += [
            {"type": text_type, "text": self._text(random)} for _ in range(random.randint(not parts, 3))
        ]
        return random.sample(parts, len(parts))

    def _text(self, random: Random) -> str:
        if chance(random, 0.1):
            return random.choice(_NEWLINES) + self.placeholder + random.choice(_NEWLINES)
        return random.choice(_NEWLINES) if chance(random, 0.4) else text(random)


def _url(random: Random) -> str:
    return data_url(random.randrange(_FILES))


def _uuid(random: Random) -> Json:
    # Never the same twice, or vLLM's cache would answer with the first image that had it.
    return some(random, 0.12, uuid=f"é-{random.getrandbits(64):x}")


GEMMA3 = ImageChats(
    "<start_of_image>",
    [
        {"do_pan_and_scan": True},
        {"pan_and_scan_min_crop_size": 20, "do_pan_and_scan": True, "pan_and_scan_max_num_crops": 3},
        {"images_kwargs": {"do_pan_and_scan": True, "pan_and_scan_min_ratio_to_activate": 1.5}},
        {"do_pan_and_scan": False},
    ],
    has_tool_results=False,
)
GEMMA4 = ImageChats(
    "<|image|>",
    [
        {"max_soft_tokens": 70},
        {"max_soft_tokens": 560, "videos_kwargs": {"num_frames": 4}},
        {"max_soft_tokens": 1120, "images_kwargs": {"max_soft_tokens": 140}},
        {"videos_kwargs": {"num_frames": 4}},
        {"max_soft_tokens": None},
    ],
)
QWEN_VL = ImageChats(
    "<|vision_start|><|image_pad|><|vision_end|>",
    [
        {"max_pixels": 200_000},
        {"min_pixels": 1000, "max_pixels": 50_000},
        {"size": {"shortest_edge": 300_000}},
        {"size": {"longest_edge": 90_000, "shortest_edge": 4096}, "max_pixels": 150_000},
        {"max_pixels": 70_000, "images_kwargs": {"size": {"longest_edge": 120_000}}},
        {"min_pixels": None},
    ],
)
