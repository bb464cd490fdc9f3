"""An image on its way through the prefill. It travels inside the token ids, as the tokens that stand for it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from . import image_files
from .processor import ImageProcessor


@dataclass(frozen=True)
class Features:
    """What the vision tower makes of an image's n tokens."""

    embeddings: Tensor
    """[n, D], in place of the tokens' own."""
    deep: Sequence[Tensor]
    """[n, D] each, which Qwen3-VL adds to the outputs of its first layers."""
    offsets: Tensor | None
    """[3, n]: each token's time, row and column within the image, on a model whose positions have three parts."""


class Image:
    """An image of a message. It is read on first use, and a file stays compressed until the vision tower needs it."""

    def __init__(self, source: Any, name: str, processor: ImageProcessor) -> None:
        self.source, self.name, self.processor = source, name, processor
        self.features: Features | None = None

    @cached_property
    def _held(self) -> Any:
        return image_files.fetch(self.source, self.name)

    def open(self) -> Any:
        return image_files.decode(self._held, self.name) if isinstance(self._held, bytes) else self._held

    @cached_property
    def digest(self) -> bytes:
        held = self._held
        return hashlib.sha256(held if isinstance(held, bytes) else f"{held.size}".encode() + held.tobytes()).digest()

    @cached_property
    def text(self) -> str:
        """What the model's processor writes in place of it: its tokens, and the marks around them."""
        return self.processor.text_for(self.open(), self.name)

    @cached_property
    def n_tokens(self) -> int:
        return self.text.count(self.processor.token)


class ImageToken(int):
    """The id of the model's image token, which also knows the part of an image that it stands for.

    So whatever cuts or repeats token ids, as a chunk or a replay does, cuts or repeats the images. Tokens of different
    images are unequal, so that ids remain a safe key for a context.
    """

    image: Image
    index: int

    @classmethod
    def all_of(cls, image: Image) -> list[ImageToken]:
        tokens = [cls(image.processor.token_id) for _ in range(image.n_tokens)]
        for index, token in enumerate(tokens):
            token.image, token.index = image, index
        return tokens

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and (self.image.digest, self.index) == (other.image.digest, other.index)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.image.digest, self.index))


def images_in(ids: Sequence[int]) -> list[Image]:
    return list(dict.fromkeys(token.image for token in ids if isinstance(token, ImageToken)))


def written_out(text: str, images: Sequence[Image | None]) -> str:
    """A template's text, with each image's placeholder replaced as the processor does it. None is one read earlier."""
    if (placeholder := next((image.processor.placeholder for image in images if image), None)) is None:
        return text
    first, *rest = text.split(placeholder)
    if len(rest) != len(images):
        raise ValueError(
            f"the messages have {len(images)} images, and the prompt has {placeholder} {len(rest)} times: the chat "
            f"template must write it for each image, and no text may hold it as a special token"
        )
    return first + "".join((one.text if one else placeholder) + after for one, after in zip(images, rest, strict=True))


def carrying(ids: list[int], images: Sequence[Image]) -> list[int]:
    """The ids of a text that is `written_out`, with each image token knowing its image."""
    if not images:
        return ids
    tokens, wanted = [token for image in images for token in ImageToken.all_of(image)], images[0].processor.token_id
    if ids.count(wanted) != len(tokens):
        raise ValueError(f"the images take {len(tokens)} tokens, and the prompt has {ids.count(wanted)} image tokens")
    remaining = iter(tokens)
    return [next(remaining) if token == wanted else token for token in ids]


def chunk_end(ids: Sequence[int], end: int) -> int:
    """Where a chunk ends that was to end at `end`. Image tokens that attend to one another stay together."""
    while end < len(ids) and isinstance(token := ids[end], ImageToken) and isinstance(ids[end - 1], ImageToken):
        if not token.image.processor.family.two_way:
            break
        end += 1
    return end
