"""Opening an image as users have it, and refusing one that is broken or enormous before it is decoded."""

import base64
import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
from torch import Tensor
from transformers.utils import is_vision_available

from .pixels import as_shown

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")  # not EPS, which is a program
MOST_BYTES = 2**28
MOST_PAGES = 1000
HALVED = 3  # a JPEG with up to so many times the most pixels is decoded at half its size
MOST_ELONGATED = 200  # a processor that scales the short side up would turn a thin strip into gigabytes
NO_PILLOW = "images need Pillow: pip install 'kvpress-like[images]'"
TIMEOUT = 30  # seconds that a web server may be silent


def fetch(source: Any, name: str) -> Any:
    """A file's bytes, from a path, a URL or base64; or a copy of an image that is in memory already."""
    if not is_vision_available():
        raise ImportError(NO_PILLOW)
    from PIL import Image
    from transformers.image_transforms import to_pil_image

    if isinstance(source, np.ndarray | Tensor):
        try:
            source = to_pil_image(source)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} is an array that is not an image: {error}") from error
    if isinstance(source, Image.Image):
        return _decoded(source, name)
    if not isinstance(source, bytes | str | os.PathLike):
        raise TypeError(f"{name} must be a PIL image, a path, a URL, base64 or bytes, not {type(source).__name__}")
    data = source if isinstance(source, bytes) else _read(source, name)
    if len(data) > MOST_BYTES:
        raise ValueError(f"{name} is larger than {MOST_BYTES // 2**20} MiB")
    return data


def decode(data: bytes, name: str) -> Any:
    """The upright RGB image in a file of one page."""
    with _reading(name):
        image = _open(data)
        numbers = _page_numbers(image)
    if len(numbers) > 1:
        raise ValueError(f"{name} has several pages or frames: give each as an image of its own")
    return _decoded(image, name, numbers[0])


def pages(data: bytes, name: str) -> list[bytes]:
    """A file for each page of a TIFF, or else the file itself. All are checked."""
    with _reading(name):
        image = _open(data)
        numbers = _page_numbers(image)
    if image.format != "TIFF" or len(numbers) == 1:
        decode(data, name)
        return [data]
    if len(numbers) > MOST_PAGES:
        raise ValueError(f"{name} has more than {MOST_PAGES:,} pages")
    files = [io.BytesIO() for _ in numbers]
    for count, (number, file) in enumerate(zip(numbers, files, strict=True), 1):
        _decoded(image, f"page {count} of {name}", number).save(file, "PNG", compress_level=1)
    return [file.getvalue() for file in files]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Pillow's errors, as ones that name the image."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} has more than {Image.MAX_IMAGE_PIXELS:,} pixels: scale it down") from error
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not an image in one of the formats {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, TypeError, LookupError, EOFError, struct.error) as error:
        raise ValueError(f"{name} is damaged: {error}") from error


def _open(data: bytes) -> Any:
    """Only its header is read."""
    from PIL import Image, JpegImagePlugin

    if not data.startswith(b"\xff\xd8\xff"):
        Image.init()
        return Image.open(io.BytesIO(data), formats=[one for one in FORMATS if one in Image.OPEN])
    # `Image.open` refuses a phone's 200 megapixels before they can be halved. Of an MPO, this reads the main photo.
    image, most = JpegImagePlugin.JpegImageFile(io.BytesIO(data)), Image.MAX_IMAGE_PIXELS or np.inf
    if most < image.width * image.height <= HALVED * most:
        image.draft(None, (image.width // 2, image.height // 2))
    return image


def _page_numbers(image: Any) -> list[int]:
    """Without a TIFF's previews. It stops counting once there are too many."""
    from PIL import ExifTags, ImageSequence, UnidentifiedImageError

    if image.format != "TIFF":
        return [0, 1] if getattr(image, "is_animated", False) else [0]
    frames: Iterator[Any] = islice(ImageSequence.Iterator(image), 2 * MOST_PAGES + 1)
    kinds = [frame.tag_v2.get(ExifTags.Base.NewSubfileType, 0) for frame in frames]
    if not (numbers := [number for number, kind in enumerate(kinds) if not kind & 1]):
        raise UnidentifiedImageError  # a camera's raw file, of which Pillow sees only the preview
    return numbers


def _read(source: str | os.PathLike[str], name: str) -> bytes:
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
        try:
            with urlopen(source, timeout=TIMEOUT) as response:
                return response.read(MOST_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise ValueError(f"{name} cannot be fetched from {source:.80}: {error}") from error
    if os.path.exists(path := os.path.expanduser(source)):
        with Path(path).open("rb") as file:
            return file.read(MOST_BYTES + 1)
    try:
        if len(path) > 64:  # a short name may be base64 by chance, and no image is so short
            return base64.b64decode("".join(path.split()), validate=True)
    except ValueError:
        pass
    raise FileNotFoundError(f"{name}: there is no file {path!r:.200}")


def _decoded(image: Any, name: str, page: int | None = None) -> Any:
    """Until here, only the header of a file has been read."""
    from PIL import Image

    if page is not None:
        image.seek(page)
    width, height = image.size
    if width * height > (Image.MAX_IMAGE_PIXELS or np.inf):
        raise ValueError(f"{name} has {width}×{height} pixels, more than {Image.MAX_IMAGE_PIXELS:,}: scale it down")
    if not min(width, height) or max(width, height) > MOST_ELONGATED * min(width, height):
        raise ValueError(
            f"{name} has {width}×{height} pixels: one side may be {MOST_ELONGATED} times the other at most"
        )
    with _reading(name):
        return as_shown(image)
