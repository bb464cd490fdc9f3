"""A model's own processor, which says what tokens an image takes and prepares its pixels."""

import warnings
from dataclasses import dataclass
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoProcessor
from transformers.utils import is_torchvision_available, is_vision_available

from ...internals.transformers import commit_hash
from ...support.errors import attempt
from .image_files import NO_PILLOW


@dataclass(frozen=True)
class Family:
    """How a model's image tokens differ from those of text."""

    two_way: bool = False
    """The tokens of an image all attend to one another."""
    grid: bool = False
    """Positions have three parts, and an image takes only as many as its longer side has tokens."""


FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm", "llava"), Family()),
    "gemma3": Family(two_way=True),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"), Family(grid=True)),
}
"""By `model_type`. A text alone cannot show how a model treats images, so no parity check can replace this."""


class ImageProcessor:
    def __init__(self, processor: Any, config: Any) -> None:
        self.processor, self.family = processor, FAMILIES[config.model_type]
        self.placeholder: str = processor.image_token
        """What the chat template writes for an image."""
        self.token_id: int = config.image_token_id
        self.token: str = processor.tokenizer.convert_ids_to_tokens(self.token_id)
        self._latest: tuple[Any, str] = None, ""

    def inputs(self, image: Any, **options: Any) -> Any:
        """The model's inputs for a PIL image alone."""
        return self.processor(
            text=[self.placeholder], images=[[image]], add_special_tokens=False, return_tensors="pt", **options
        )

    def text_for(self, image: Any, name: str) -> str:
        """What replaces the placeholder. Of the image only its size counts, which the pages of a document share."""
        (latest, text), key = self._latest, (image.size, self.processor.image_processor.to_json_string())
        if key != latest:
            try:
                [[found]] = self.inputs(image, return_text_replacement_offsets=True)["text_replacement_offsets"]
            except ValueError as error:
                raise ValueError(f"the model's processor refuses {name}: {error}") from error
            _, text = self._latest = key, found["replacement"]
        return text

    def template_for(self, tokenizer: Any) -> str | None:
        """The processor's chat template, which knows images, unless the user has given the tokenizer another."""
        own = tokenizer.chat_template and tokenizer.chat_template != self.processor.tokenizer.chat_template
        return None if own else self.processor.chat_template


def open_processor(model: Any, given: Any = None, local_files_only: bool = False) -> ImageProcessor | str:
    """From a processor, its name, or else the model's own files. A string says why the model takes no images."""
    config, name, hub = model.config, type(model).__name__, {"local_files_only": local_files_only}
    if config.model_type not in FAMILIES:
        reason = f"{name} takes no images here: the model types that do are {', '.join(FAMILIES)}"
        if config.model_type.removesuffix("_text") in FAMILIES:
            reason = f"{name} has no vision tower: if the checkpoint has one, load it with AutoModelForImageTextToText"
        if given is not None:
            warnings.warn(f"processor has no effect, since {reason}", stacklevel=2)
        return reason
    if not is_vision_available():
        return NO_PILLOW
    if given is not None:
        return ImageProcessor(_load(config, given, **hub) if isinstance(given, str) else given, config)
    remedy = "pass processor=... when making the pipeline"
    if not config.name_or_path:
        return f"images need the model's processor: {remedy}"
    with attempt(OSError, ValueError, ImportError, AttributeError) as outcome:  # the model still answers about texts
        return ImageProcessor(_load(config, config.name_or_path, revision=commit_hash(config) or "main", **hub), config)
    return f"the processor of {config.name_or_path} did not load, so {remedy} ({outcome.failure})"


def _load(config: Any, name: str, **hub: Any) -> Any:
    kind = PROCESSOR_MAPPING[type(config)]
    if "video_processor" in kind.get_attributes() and not is_torchvision_available():
        return without_videos(kind).from_pretrained(name, **hub)
    return AutoProcessor.from_pretrained(name, trust_remote_code=False, **hub)


def without_videos(kind: Any) -> Any:
    """A processor's class less its part for videos, which alone needs torchvision."""
    parts = [part for part in kind.get_attributes() if part != "video_processor"]
    methods = {
        "get_attributes": classmethod(lambda cls: list(parts)),
        "__reduce__": lambda self: (_blank, (kind,), vars(self)),  # pickle cannot find such a class by its name
    }
    return type(kind.__name__, (kind,), methods)


def _blank(kind: Any) -> Any:
    return object.__new__(without_videos(kind))
