"""The header reader, against Pillow decoding the whole file as vLLM does."""

import contextlib
import io
import struct
import zlib
from random import Random

import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin, TiffImagePlugin

from conformance.cases.image_files import image_file
from tests.vision_models import FAMILIES, vision_model
from tokend.errors import InvalidInput
from tokend.text.loading import load_model
from tokend.text.prompts.images.headers import read_header

pytestmark = pytest.mark.filterwarnings("ignore")


def decoded(file):
    image = Image.open(io.BytesIO(file))
    with contextlib.suppress(Exception):
        image = ImageOps.exif_transpose(image)
    image.load()
    return (sorted(image.size), image.mode == "RGB" and "transparency" not in image.info)


def read(file):
    header = read_header(file)
    return sorted(header[:2]), header.is_plain_rgb


@pytest.fixture(scope="module")
def files():
    made = [image_file(Random(seed)) for seed in range(150)]
    assert {kind for kind, _ in made} == {"JPEG", "PNG", "WEBP", "GIF", "MPO"}
    return made


def test_the_header_says_what_decoding_would_with_no_pixel_decoded(files, monkeypatch):
    expected = [decoded(file) for _, file in files]
    loads = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: loads.append(image))
    assert [read(file) for _, file in files] == expected
    assert loads == []


def test_a_damaged_file_that_pillow_decodes_gets_its_size_or_a_refusal(files):
    random, served, refused = Random(0), 0, 0
    small = [file for _, file in files if read_header(file).width * read_header(file).height < 50_000]
    for file in small * 20:
        damaged = bytearray(file)
        for _ in range(random.randint(1, 2)):
            damaged[random.randrange(-min(len(file), 200), min(len(file), 200))] = random.randrange(256)
        try:
            header = read_header(bytes(damaged))
        except InvalidInput:
            refused += 1
            continue
        if header.width * header.height < 1_000_000:
            try:
                expected = decoded(damaged)
            except Exception:
                continue
            assert read(bytes(damaged)) == expected
            served += 1
    assert refused > 100 and served > 300


def chunk(kind, data, length=None):
    crc = zlib.crc32(kind + data).to_bytes(4, "big")
    return (len(data) if length is None else length).to_bytes(4, "big") + kind + data + crc


def ihdr(width, height):
    return chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))


PIXELS, END = zlib.compress(bytes(20)), chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "rest",
    [
        # As in the image that llm-d warms up with.
        chunk(b"IDAT", PIXELS, len(PIXELS) - 2) + END,
        chunk(b"IDAT", PIXELS, len(PIXELS) + 99) + END,
        chunk(b"IDAT", PIXELS),
        chunk(b"IDAT", PIXELS) + b"\xff" * 30,
        chunk(b"IDAT", PIXELS) + chunk(b"tRNS", bytes(6))[:-4] + bytes(4) + END,
        chunk(b"IDAT", PIXELS) + chunk(b"tEXt", b"a\0b", 999),
        chunk(b"IDAT", PIXELS) + ihdr(50, 50) + END,
    ],
    ids=["short length", "long length", "no end", "junk", "late bad CRC", "late cut", "late IHDR"],
)
def test_a_flawed_png_that_pillow_decodes_is_read(rest):
    file = b"\x89PNG\r\n\x1a\n" + ihdr(3, 2) + rest
    assert read(file) == decoded(file)


@pytest.mark.parametrize("kind", ["text", "PNG", "JPEG", "WEBP"])
def test_exif_is_not_parsed(kind, monkeypatch):
    exif, file = Image.Exif(), io.BytesIO()
    exif.update({0x112: 6, 0x128: 2, 0x11A: 72, 0x7777: (TiffImagePlugin.IFDRational(1, 3),) * 1000})
    if kind == "text":
        texts = PngImagePlugin.PngInfo()
        texts.add_text("Raw profile type exif", f"\n\n\n{exif.tobytes().hex()}", zip=True)
        Image.new("L", (3, 2)).save(file, "PNG", pnginfo=texts)
    else:
        Image.new("L", (3, 2)).save(file, kind, exif=exif)
    expected, loads = decoded(file.getvalue()), []
    monkeypatch.setattr(Image.Exif, "load", lambda *args: loads.append(args))
    assert read(file.getvalue()) == expected
    assert loads == []


@pytest.mark.parametrize("model_type", FAMILIES)
def test_orientation_changes_no_count(model_type, tmp_path):
    family, random = load_model(str(vision_model(tmp_path, model_type))).image_family, Random(0)
    family = family.with_kwargs({"do_pan_and_scan": True})
    for _ in range(2000):
        width, height = random.randint(30, 5000), random.randint(30, 5000)
        assert family.count(width, height) == family.count(height, width)


def test_the_tables_of_a_jpeg_are_bounded():
    with pytest.raises(InvalidInput, match="JPEG tables"):
        read_header(b"\xff\xd8" + (b"\xff\xdb\0\x43" + bytes(65)) * 1000)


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
        b"RIFF\xff\xff\xff\0WEBP" + b"none\0\0\0\0" * 20_000,
    ],
    ids=["JPEG", "PNG", "GIF", "WEBP"],
)
def test_the_work_on_a_header_is_bounded(file):
    with pytest.raises(InvalidInput, match="blocks"):
        read_header(file)
