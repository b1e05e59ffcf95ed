"""Images through every way in. That the ids and hashes are vLLM's is for tests/conformance."""

import base64
import io
import json
import socket

import pytest
from PIL import Image

from tests.serving import Server, tokend
from tests.transport.http.calling import CHAT, post
from tests.vision_models import FAMILIES, vision_model
from tokend_client import InvalidArgument, TokendError


def base64_png(width, height, mode="RGB"):
    Image.new(mode, (width, height)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def stated(width, height, url="cat.jpg"):
    return {"type": "image_url", "image_url": {"url": url}, "width": width, "height": height, "uuid": "cat"}


def chat(*parts):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
    return [{"role": "user", "content": content}]


PNG = base64_png(640, 480)
PHOTO = part(PNG)
TWO = chat("Is\n", PHOTO, "or", part(base64_png(100, 100, "L")), "\n\nlarger?")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = [f"{name}={vision_model(tmp_path_factory.mktemp(name), name)}" for name in sorted(FAMILIES)]
    limits = ["--max-images=3", "--max-image-bytes=10000", "--max-image-pixels=9000000"]
    with Server(*models, "text=demo", *limits, "--max-image-tokens=3000") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client(model="gemma4") as client:
        yield client


@pytest.mark.parametrize(
    ("model", "lengths"), [("gemma3", [260, 260]), ("gemma4", [268, 258]), ("qwen2_vl", [391, 16])]
)
def test_every_way_in_gives_the_same_spans_and_hashes(server, client, model, lengths):
    encoding = client.encode_chat(TWO, model=model)
    assert [image.length for image in encoding.images] == lengths
    rendered = client.render({"messages": TWO}, model=model)
    assert (rendered.ids, rendered.images) == (encoding.ids, encoding.images)
    reply = post(server.http, CHAT, model=model, messages=TWO)
    spans, hashes = (reply["features"][name]["image"] for name in ("mm_placeholders", "mm_hashes"))
    assert reply["token_ids"] == encoding.ids
    assert [(s["offset"], s["length"], h) for s, h in zip(spans, hashes, strict=True)] == encoding.images


def test_the_three_apis_read_an_image_in_a_tool_result(client):
    [expected] = client.encode_chat(chat(PHOTO)).images
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    output = [{"type": "input_image", "image_url": PHOTO["image_url"]["url"], "detail": "auto"}]
    bodies = {
        "chat": {"messages": [{"role": "tool", "tool_call_id": "1", "content": [PHOTO]}]},
        "messages": {"messages": chat({"type": "tool_result", "tool_use_id": "1", "content": [image]})},
        "responses": {"input": [{"type": "function_call_output", "call_id": "1", "output": output}]},
    }
    for api, body in bodies.items():
        assert [each[1:] for each in client.render(body, api).images] == [expected[1:]], api


def test_the_commands(server, client, tmp_path):
    (file := tmp_path / "chat.json").write_text(json.dumps({"messages": TWO}))
    done = tokend("count", "--chat", "-f", file, "-a", server.address, "-m", "gemma4")
    assert (done.stdout, done.stderr) == (f"{len(client.encode_chat(TWO))}\n", "")
    assert [model.serves_images for model in client.info().models] == [True, True, True, False]


def test_a_url_is_never_fetched_and_its_size_can_be_stated(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        with pytest.raises(InvalidArgument, match=r'fetches no URL.*"width".*"uuid"'):
            client.encode_chat(chat({"type": "image_url", "image_url": {"url": url}}))
        encoding = client.encode_chat(chat(stated(640, 480, url)))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert encoding.ids == client.encode_chat(chat(PHOTO)).ids
    assert encoding.images[0].hash == "uuid:cat"


@pytest.mark.parametrize(
    ("parts", "more", "words"),
    [
        (["a", part("bm90IGFuIGltYWdl")], {}, r"messages\[0\].content\[1\] is damaged"),
        ([part("not base64!")], {}, "not valid base64"),
        ([PHOTO] * 4, {}, "--max-images"),
        ([part("A" * 20_000)], {}, "--max-image-bytes"),
        ([stated(3001, 3000)], {}, "--max-image-pixels"),
        ([stated(True, 5)], {}, '"width"'),
        ([stated(9, 9)] * 3, {"mm_processor_kwargs": {"max_soft_tokens": 1120}}, "--max-image-tokens"),
        ([PHOTO], {"mm_processor_kwargs": {"do_resize": False}}, "'do_resize', which tokend does not"),
        ([PHOTO], {"mm_processor_kwargs": {"max_soft_tokens": 71}}, "wrong max_soft_tokens"),
        ([PHOTO], {"mm_processor_kwargs": {"images_kwargs": {"fps": 2}}}, "'fps', which tokend does not"),
        ([PHOTO], {"mm_processor_kwargs": {"fps": 2**70}}, "wrong fps"),
        ([PHOTO], {"mm_processor_kwargs": dict.fromkeys(map(str, range(99)))}, "wrong size or name"),
        ([PHOTO], {"media_io_kwargs": {"image": {"image_mode": "L"}}}, "media_io_kwargs"),
        ([stated(201, 1)], {"model": "qwen2_vl"}, "aspect ratio"),
        ([PHOTO], {"model": "text"}, "images are not served"),
        ([{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}], {}, "audio"),
        ([{"type": "video_url", "video_url": {"url": "cat.mp4"}}], {}, "video"),
    ],
)
def test_refusals_name_the_cause(client, parts, more, words):
    with pytest.raises(TokendError, match=words):
        client.render({"messages": chat(*parts), **more})


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_each_image_whole_or_is_refused(client, side):
    messages = chat("one two three", stated(3000, 20), "four five six")
    whole = client.encode_chat(messages)
    [image] = whole.images
    spare = image.offset if side == "left" else len(whole) - image.offset - image.length
    for cut in range(1, spare + 1):
        kept = client.encode_chat(messages, max_tokens=len(whole) - cut, truncation_side=side)
        assert kept.ids == (whole.ids[cut:] if side == "left" else whole.ids[:-cut])
        assert kept.images == [image._replace(offset=image.offset - cut * (side == "left"))]
    for keep in (len(whole) - spare - 1, 2):
        with pytest.raises(InvalidArgument, match="drop"):
            client.encode_chat(messages, max_tokens=keep, truncation_side=side)


@pytest.mark.parametrize("model", FAMILIES)
def test_an_images_ids_point_to_its_placeholder(client, model):
    encoding = client.encode_chat(TWO, model=model, offsets="chars", return_text=True)
    assert encoding.ids == client.encode_chat(TWO, model=model).ids
    texts = [encoding.text[start:end] for start, end in encoding.offsets]
    for offset, length, _ in encoding.images:
        assert {text.strip() for text in texts[offset : offset + length]} == {FAMILIES[model][1]}
    assert "".join(texts[offset + length :]).lstrip() == "larger?<end_of_turn>\n"


def test_a_typed_placeholder_takes_the_image_unless_it_is_escaped(client):
    [usual] = client.encode_chat(chat(PHOTO)).images
    messages = chat("<|image|> and", PHOTO)
    assert client.encode_chat(messages).images == [usual]
    escaped = client.encode_chat(messages, escape_content=True)
    [image] = escaped.images
    assert client.decode(escaped.ids[: image.offset]).endswith("<|image|> and")


@pytest.mark.parametrize("model", FAMILIES)
def test_kwargs_for_video_change_only_an_images_hash(client, model):
    plain = client.render({"messages": TWO}, model=model)
    given = client.render({"messages": TWO, "mm_processor_kwargs": {"fps": 2, "max_frames": 8}}, model=model)
    assert given.ids == plain.ids and given.images[0].hash != plain.images[0].hash
