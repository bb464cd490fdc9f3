"""The content of a chat message: a string, or, if it holds an image, a list of parts in Transformers' format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..model.vision.images import Image
from ..model.vision.processor import ImageProcessor
from ..support.checks import check_type

Content = str | Sequence[Mapping[str, Any]]
"""A part is {"type": "text", "text": str} or {"type": "image", "image": Image}. Once read, it loses its image."""

AN_IMAGE = {"type": "image"}
SOURCES = ("image", "url", "path", "base64", "image_url")  # the keys that may hold an image


def parse_content(content: Any, where: str, processor: ImageProcessor | str) -> Content:
    """From what a user gave for `where`. No image is read yet. `processor` may be the reason why there is none."""
    if not isinstance(content, list | tuple):
        check_type(f"the content of {where}", content, str, "a string, or a list of text and image parts")
        return content
    parts = [_parse_part(part, f"part {i} of {where}", processor) for i, part in enumerate(content)]
    return parts if images_of(parts) else text_of(parts)


def _parse_part(part: Any, where: str, processor: ImageProcessor | str) -> Mapping[str, Any]:
    check_type(where, part, Mapping, 'a dict such as {"type": "text", "text": "..."}')
    # A dataset gives every part the keys of all parts, with None for those that it lacks.
    kind, rest = part.get("type"), {key: one for key, one in part.items() if key != "type" and one is not None}
    if kind not in ("text", "image", "image_url"):
        raise ValueError(f"{where} has the type {kind!r:.40}; only text and image are supported")
    keys = ("text",) if kind == "text" else SOURCES
    if len(rest) != 1 or next(iter(rest)) not in keys:
        raise ValueError(f"{where} must have its type and one key ({', '.join(keys)}), and it has {list(rest)}")
    [value] = rest.values()
    if kind == "text":
        check_type(f"the text of {where}", value, str, "a string")
        return _text(value)
    if isinstance(processor, str):
        raise ValueError(f"{where} is an image, but {processor}")
    source = value.get("url") if isinstance(value, Mapping) else value
    image = source if isinstance(source, Image) else Image(source, f"the image in {where}", processor)
    return {"type": "image", "image": image}


def as_parts(content: Content) -> Sequence[Mapping[str, Any]]:
    return [_text(content)] if isinstance(content, str) else content


def images_of(content: Content) -> list[Image]:
    return [part["image"] for part in as_parts(content) if "image" in part]


def without_images(content: Content) -> Content:
    """As JSON, with only the places of its images."""
    if isinstance(content, str):
        return content
    return [dict(part if part["type"] == "text" else AN_IMAGE) for part in content if part != _text("")]


def text_of(content: Content) -> str:
    return "\n".join(part["text"] for part in as_parts(content) if part["type"] == "text")


def map_text(content: Content, change: Callable[[str], str]) -> Content:
    if isinstance(content, str):
        return change(content)
    return [_text(change(part["text"])) if part["type"] == "text" else part for part in content]


def split_last_text(content: Content) -> tuple[Content, str]:
    """The content with the text that ends it taken out, and that text."""
    if isinstance(content, str):
        return "", content
    return ([*content[:-1], _text("")], content[-1]["text"]) if content[-1]["type"] == "text" else (content, "")


def with_text(content: Content, text: str) -> Content:
    """The content with more text at its end."""
    if isinstance(content, str):
        return content + text
    if not text:
        return content
    if content[-1]["type"] == "text":
        return [*content[:-1], _text(content[-1]["text"] + text)]
    return [*content, _text(text)]


def joined(start: Content, rest: Content) -> Content:
    if isinstance(rest, str):
        return with_text(start, rest)
    return [*as_parts(start), *rest] if start else rest


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
