"""Parts of legal requests that cost far more than their size suggests."""

import base64
import io
import struct
from typing import Any

from PIL import Image, PngImagePlugin

Json = dict[str, Any]

_ORIENTATION, _X_RESOLUTION, _SHORT, _RATIONAL = 0x112, 0x11A, 3, 5


def user(content: Any = "Hi") -> Json:
    return {"role": "user", "content": content}


def tool(name: str = "f", /, **properties: Any) -> Json:
    parameters = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


def square_default(side: int) -> Json:
    """As JSON the default is one long run of punctuation, which a BPE takes as one word."""
    return tool(grid={"type": "array", "default": [["."] * side] * side})


def parallel_calls(count: int) -> list[Json]:
    """One message with all the calls, and then a result for each."""
    names = [f"call_{number}" for number in range(count)]
    function = {"name": "f", "arguments": '{"a": 1}'}
    calls = [{"id": name, "type": "function", "function": function} for name in names]
    results = [{"role": "tool", "tool_call_id": name, "content": "ok"} for name in names]
    return [user(), {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def png(rationals: int = 0, padding: int = 0) -> Json:
    """An image part. A compressed text chunk holds its EXIF, which turns it and has this many rationals."""
    info = PngImagePlugin.PngInfo()
    info.add(b"paDd", bytes(padding))
    if rationals:
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2)
        exif += struct.pack("<HHII", _ORIENTATION, _SHORT, 1, 6)
        exif += struct.pack("<HHII", _X_RESOLUTION, _RATIONAL, rationals, 38) + bytes(4)
        exif += struct.pack("<II", 72, 7) * rationals
        info.add_text("Raw profile type exif", f"\nexif\n{len(exif)}\n{exif.hex()}", zip=True)
    Image.new("RGB", (64, 32)).save(file := io.BytesIO(), "PNG", pnginfo=info)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
