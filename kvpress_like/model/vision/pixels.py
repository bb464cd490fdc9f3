"""An image's pixels as a viewer shows them: upright, in sRGB, and on white."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

PHOTOMETRIC, SAMPLE_FORMAT = 262, 339  # TIFF's tags
WHITES = (1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
DARKEST = 16  # pixels that all stay under this part of white come from a shallower sensor, such as 12 bits in 16
FAX = 1.5  # a fax's pixels are twice as tall as they are wide


def as_shown(image: Any) -> Any:
    """A new RGB image, with no metadata that could be applied a second time."""
    from PIL import Image, ImageCms, ImageOps

    tags, profile = dict(getattr(image, "tag_v2", {})), image.info.get("icc_profile")
    across, down = map(float, image.info.get("dpi", (0, 0))) if tags else (0, 0)
    width = image.width
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image, tags)
    grey, alpha = image.mode in ("L", "LA"), None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if profile:
        colours = image if image.mode == "CMYK" else image.convert("L" if grey else "RGB")
        with suppress(ImageCms.PyCMSError):  # viewers too ignore one that is broken, or is for other channels
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB")
    image = image.convert("RGB")
    if alpha is not None:  # what is transparent is often black underneath, like the text on it
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    if down and FAX < across / down < 2 * FAX and image.width == width:
        image = image.resize((width, round(image.height * across / down)))
    image.info = {}
    return image


def _in_eight_bits(image: Any, tags: Mapping[int, Any]) -> Any:
    """Grey of 16 or 32 bits, or of floats, which Pillow would clip. White is the least usual limit that holds it."""
    from PIL import Image

    stored = np.asarray(image)
    unsigned = image.mode == "I" and tags and tags.get(SAMPLE_FORMAT, (1,)) == (1,)  # Pillow reads those as signed
    levels = (stored.view(np.uint32) if unsigned else stored).astype(np.float32)
    finite = np.isfinite(levels)
    black, peak = (float(extreme(levels, initial=0, where=finite)) for extreme in (np.min, np.max))
    limits = WHITES[2:3] if stored.itemsize == 2 else WHITES
    white = next((limit for limit in limits if peak <= np.float32(limit) < DARKEST * peak), peak)
    levels = np.nan_to_num(levels, copy=False, nan=black, posinf=white, neginf=black)
    grey = ((levels - black) * (255 / (white - black or 1))).round().astype(np.uint8)
    shown = Image.fromarray(255 - grey if tags.get(PHOTOMETRIC) == 0 else grey)
    if "transparency" in image.info:
        shown.putalpha(Image.fromarray(stored != image.info["transparency"]).convert("L"))
    return shown
