"""Images as users have them: each form gives the same pixels, or an error that names the cause."""

import base64
import functools
import http.server
import io
import struct
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps

from kvpress_like.cli.documents import read_documents
from kvpress_like.model.vision.image_files import decode

from .vision import picture, turn, vision_pipeline

PAGE = picture()


@pytest.fixture(scope="module")
def pipe():
    return vision_pipeline("llava")


def saved(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def read(pipe, part):
    """The first layer's values of an image part."""
    return pipe.compress([{"role": "user", "content": [{"type": "image"} | part]}]).layers[0].values


def test_every_way_to_give_an_image_reads_the_same(pipe, tmp_path):
    (path := tmp_path / "a page.jpg").write_bytes(data := saved(PAGE))  # a PNG, whatever its name says
    text = base64.b64encode(data).decode()
    parts = [
        *({"image": one} for one in (path, str(path), data, np.asarray(PAGE), Image.open(path), PAGE.convert("RGBA"))),
        *({"image": saved(PAGE, kind, lossless=True)} for kind in ("BMP", "TIFF", "WEBP")),
        {"image": torch.tensor(np.asarray(PAGE)).permute(2, 0, 1)},
        {"path": str(path), "text": None},
        {"base64": base64.encodebytes(data).decode()},
        {"url": f"data:image/png;base64,{text}"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}},
    ]
    expected = read(pipe, {"image": PAGE})
    assert [read(pipe, part).equal(expected) for part in parts] == [True] * len(parts)


def test_a_url_is_fetched(pipe, tmp_path):
    PAGE.save(tmp_path / "page.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert read(pipe, {"url": f"{url}/page.png"}).equal(read(pipe, {"image": PAGE}))
            with pytest.raises(ValueError, match=r"cannot be fetched from .* 404"):
                read(pipe, {"url": f"{url}/other.png"})
        finally:
            server.shutdown()


def test_an_image_is_read_as_a_viewer_shows_it(pipe):
    exif, grey = Image.Exif(), PAGE.convert("L")
    exif[ExifTags.Base.Orientation] = 6
    sideways = saved(PAGE.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert read(pipe, {"image": sideways}).equal(read(pipe, {"image": PAGE}))
    deep = saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    ink = saved(Image.merge("LA", [Image.new("L", grey.size), ImageOps.invert(grey)]))  # black on transparent
    assert [read(pipe, {"image": one}).equal(read(pipe, {"image": grey})) for one in (deep, ink)] == [True, True]


RAMP = np.tile(np.arange(0, 256, 5, dtype=np.uint8), (8, 1))
SHARES = RAMP / 255


def unsigned(data):
    """Pillow writes 32 bits only as signed."""
    return data.replace(struct.pack("<HHIH", 339, 3, 1, 2), struct.pack("<HHIH", 339, 3, 1, 1))


def in_grey(levels, dtype, kind="TIFF", **options):
    return saved(Image.fromarray(levels.astype(dtype)), kind, **options)


DEEP = {
    "pgm": in_grey(SHARES * 65535, np.uint16, "PPM"),
    "12_bits_in_16": in_grey(SHARES * 4095, np.uint16, "PNG"),
    "big_endian": in_grey(SHARES * 65535, ">u2"),
    "white_is_zero": in_grey((1 - SHARES) * 65535, np.uint16, tiffinfo={262: 0}),
    "8_bits_in_32": in_grey(RAMP, np.int32),
    "16_bits_in_32": in_grey(SHARES * 65535, np.int32),
    "31_bits": in_grey(SHARES * (2**31 - 1), np.int32),
    "32_bits": unsigned(saved(Image.fromarray((SHARES * (2**32 - 1)).astype(np.uint32).view(np.int32)), "TIFF")),
    "signed": in_grey(SHARES * 2000 - 1000, np.int32),
    "float": in_grey(SHARES, np.float32),
    "float_to_255": in_grey(RAMP, np.float32),
    "float_over_1": in_grey(SHARES * 1.2, np.float32),
    "float_with_gaps": in_grey(np.where(RAMP, SHARES, np.nan), np.float32),
    "jpeg_2000": in_grey(SHARES * 65535, np.uint16, "JPEG2000"),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_grey_keeps_its_shades(name):
    assert np.abs(np.asarray(decode(DEEP[name], name)) - RAMP[..., None].astype(int)).max() <= 1


def test_a_dim_image_stays_dim():
    for data in (in_grey(SHARES * 65535 / 5, np.uint16), in_grey(SHARES / 5, np.float32)):
        assert np.asarray(decode(data, "dim")).max() == 51


def test_colours_are_those_that_a_viewer_shows():
    red, srgb = Image.new("RGB", (8, 8), (200, 30, 30)), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    swapped = srgb.tobytes().replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    blue, clear = Image.new("RGB", (8, 8), (30, 30, 200)), Image.new("P", (8, 8))
    files = [
        (saved(red.convert("CMYK"), "JPEG"), red),
        (saved(red.convert("CMYK"), "TIFF"), red),
        (saved(red.convert("LAB"), "TIFF"), red),
        (saved(red, "MPO", save_all=True, append_images=[blue]), red),
        (saved(blue, icc_profile=swapped), red),
        (saved(blue.convert("RGBA"), icc_profile=swapped), red),
        (saved(red, icc_profile=b"broken"), red),
        (saved(red, "JPEG", exif=b"Exif\0\0broken"), red),
        (saved(clear, "GIF", transparency=0), Image.new("RGB", (8, 8), "white")),
        (in_grey(np.zeros((8, 8)), np.uint16, "PNG", transparency=0), Image.new("RGB", (8, 8), "white")),
    ]
    errors = [np.abs(np.asarray(decode(data, "it"), int) - np.asarray(shown)).max() for data, shown in files]
    assert max(errors) <= 3, errors


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
def test_a_photo_is_turned_once(kind):
    exif, upright = Image.Exif(), Image.fromarray(RAMP)
    exif[ExifTags.Base.Orientation] = 8
    found = decode(saved(upright.transpose(Image.Transpose.ROTATE_270), kind, exif=exif, quality=100), kind)
    assert np.abs(np.asarray(found)[..., 0] - RAMP.astype(int)).max() <= 3


def test_a_very_large_photo_is_halved_and_a_fax_is_stretched(monkeypatch):
    assert decode(saved(Image.new("1", (40, 20)), "TIFF", dpi=(200, 100), compression="group4"), "fax").size == (40, 40)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert decode(saved(Image.new("RGB", (60, 40)), "JPEG"), "photo").size == (30, 20)
    with pytest.raises(ValueError, match="600×400 pixels, more than"):
        decode(saved(Image.new("RGB", (600, 400)), "JPEG"), "photo")


def test_the_commands_read_each_page_of_a_scan_and_no_preview(tmp_path):
    preview, second = PAGE.resize((4, 4)), Image.fromarray(RAMP.astype(np.uint16) * 257)
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    PAGE.save(tmp_path / "scan.tif", save_all=True, append_images=[preview, second])
    found = [decode(part["image"], "page").tobytes() for part in read_documents([tmp_path / "scan.tif"]).text]
    assert found == [PAGE.tobytes(), Image.fromarray(RAMP).convert("RGB").tobytes()]


def claiming(width, height):
    """A small file whose header has this size."""
    data, header = saved(PAGE), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BAD = {
    "empty": (b"", ValueError, "is not an image in one of the formats PNG, JPEG"),
    "pdf": (b"%PDF-1.7 ...", ValueError, "is not an image"),
    "postscript": (saved(PAGE, "EPS"), ValueError, "is not an image"),
    "cut_png": (saved(PAGE)[:300], ValueError, "is damaged"),
    "cut_jpeg": (saved(PAGE, "JPEG")[:800], ValueError, "is damaged"),
    "large": (claiming(10_000, 10_000), ValueError, "10000×10000 pixels, more than"),
    "enormous": (claiming(10**6, 10**6), ValueError, "has more than .* pixels: scale it down"),
    "strip": (claiming(1, 10**6), ValueError, "one side may be 200 times the other"),
    "no_pixels": (Image.new("RGB", (0, 0)), ValueError, "0×0 pixels"),
    "pages": (saved(PAGE, "TIFF", save_all=True, append_images=[PAGE]), ValueError, "several pages"),
    "missing": (Path("nowhere/page.png"), FileNotFoundError, "there is no file 'nowhere/page.png'"),
    "number": (3, TypeError, "must be a PIL image, a path"),
    "vector": (np.zeros(5), ValueError, "is an array that is not an image"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_is_named_with_its_fault(pipe, name):
    source, error, message = BAD[name]
    with pytest.raises(error, match=f"the image in part 1 of message 0.*{message}"):
        pipe([turn("Read this.", source)])


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "video", "url": "a.mp4"}, "has the type 'video'"),
        ({"type": "image"}, r"one key \(image, url"),
        ({"type": "image", "image": PAGE, "max_pixels": 5}, "it has .*max_pixels"),
        ({"type": "text", "text": 3}, "must be a string"),
        ("Hello", "must be a dict"),
    ],
)
def test_a_bad_part_is_named(pipe, part, message):
    with pytest.raises((ValueError, TypeError), match=f"part 0 of message 0.*{message}"):
        pipe([{"role": "user", "content": [part]}])


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (40, 1), (2, 400)])
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_a_tiny_or_thin_image_is_read(family, size):
    pipe = vision_pipeline(family)
    assert pipe.model.config.image_token_id in pipe.compress([turn(Image.new("RGB", size, "red"))]).token_ids
