"""The header reader, against Pillow decoding the whole file as vLLM does."""

import contextlib
import io
from random import Random

import pytest
from PIL import Image, ImageFile, ImageOps

from conformance.cases.image_files import image_file
from tokend.errors import InvalidInput
from tokend.text.prompts.images.headers import read_header

pytestmark = pytest.mark.filterwarnings("ignore")


def decoded(file):
    image = Image.open(io.BytesIO(file))
    with contextlib.suppress(Exception):
        image = ImageOps.exif_transpose(image)
    image.load()
    return (*image.size, image.mode == "RGB" and "transparency" not in image.info)


@pytest.fixture(scope="module")
def files():
    made = [image_file(Random(seed)) for seed in range(150)]
    assert {kind for kind, _ in made} == {"JPEG", "PNG", "WEBP", "GIF", "MPO"}
    return made


def test_the_header_says_what_decoding_would_with_no_pixel_decoded(files, monkeypatch):
    expected = [decoded(file) for _, file in files]
    loads = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: loads.append(image))
    assert [read_header(file) for _, file in files] == expected
    assert loads == []


def test_damage_gives_a_size_or_a_refusal(files):
    random, refused = Random(0), 0
    for _, file in files * 8:
        damaged = bytearray(file)
        for _ in range(random.randint(1, 4)):
            damaged[random.randrange(min(len(file), 200))] = random.randrange(256)
        try:
            header = read_header(bytes(damaged))
            assert header.width > 0 and header.height > 0
        except InvalidInput:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_half_a_file_is_refused(kind):
    Image.frombytes("L", (64, 64), Random(0).randbytes(4096)).save(file := io.BytesIO(), kind)
    with pytest.raises(InvalidInput, match=r"cut short|damaged"):
        read_header(file.getvalue()[: file.tell() // 2])


@pytest.mark.parametrize(
    "file",
    [
        b"\xff\xd8" + b"\xff\xfe\0\2" * 20_000,
        b"\x89PNG\r\n\x1a\n" + b"\0\0\0\0noNe\0\0\0\0" * 20_000,
        b"GIF89a\1\0\1\0\0\0\0!\xfe" + b"\1x" * 20_000,
    ],
    ids=["JPEG", "PNG", "GIF"],
)
def test_the_work_on_a_header_is_bounded(file):
    with pytest.raises(InvalidInput, match="blocks"):
        read_header(file)
