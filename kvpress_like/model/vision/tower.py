"""Running the vision tower, and putting what it gives into a forward call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ..attention import Pass, current_pass, running
from ..shadow import body_of
from .images import Features, Image, ImageToken


class _ReachedError(Exception):
    """Leaves a model where it calls its text decoder, with the keywords of that call."""


class VisionTower:
    """The model's own forward on an image alone, as far as its text decoder. So no architecture is rewritten."""

    def __init__(self, shadow: Any, device: torch.device) -> None:
        """It takes over a shadow that has the model's own attention."""

        def stop(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            raise _ReachedError(kwargs)

        self.body, self.device = body_of(shadow), device
        self.body.get_decoder().register_forward_pre_hook(stop, with_kwargs=True)

    @torch.no_grad()
    def features(self, image: Image) -> Features:
        """They are kept with the image, and off the device, for later chunks and replays."""
        if (features := image.features) is None:
            inputs = image.processor.inputs(image.open()).to(self.device, self.body.dtype)
            inputs.pop("token_type_ids", None)  # Gemma 3 would only make masks of them
            try:
                with running(Pass()):
                    self.body(**inputs, use_cache=False)
            except _ReachedError as reached:
                [given] = reached.args
            own = inputs["input_ids"][0].cpu() == image.processor.token_id
            deep = [one.cpu() for one in given.get("deepstack_visual_embeds") or ()]
            grid = given["position_ids"][-3:, 0].cpu()[:, own] if image.processor.family.grid else None
            offsets = None if grid is None else grid - grid.min()
            features = image.features = Features(given["inputs_embeds"][0].cpu()[own], deep, offsets)
        return features


@dataclass(frozen=True)
class CallImages:
    """The image tokens among the T tokens of one forward call."""

    runs: Sequence[tuple[slice, Features]]
    """Each unbroken run of them, and its share of its image's features."""
    two_way: bool
    starts: Tensor | None
    """[T + 1]: the position, from the call's first, of each token or of its image. None if each token takes one."""

    @classmethod
    def of(cls, ids: Sequence[int], tower: VisionTower, in_order: bool) -> CallImages:
        """`in_order` if the tokens are one text, and not sequences whose positions the caller has chosen."""
        runs, steps, at = [], torch.ones(len(ids) + 1, dtype=torch.long), 0
        for image, tokens in groupby(ids, lambda token: token.image if isinstance(token, ImageToken) else None):
            run: list[Any] = list(tokens)
            span, at = slice(at, at + len(run)), at + len(run)
            if image is not None:
                whole, part, family = tower.features(image), [token.index for token in run], image.processor.family
                offsets = None if whole.offsets is None else whole.offsets[:, part]
                runs.append((span, Features(whole.embeddings[part], [one[part] for one in whole.deep], offsets)))
                if whole.offsets is not None:  # the text goes on after the image's longer side
                    steps[span.start + 1 : at + 1] = 0
                    steps[at] = whole.offsets.max() + 1 if part[-1] + 1 == image.n_tokens else 0
        return cls(runs, family.two_way, steps.cumsum(0) - 1 if family.grid and in_order else None)

    @property
    def spans(self) -> list[slice]:
        return [span for span, _ in self.runs]

    def decoder_inputs(self, given: dict[str, Any]) -> dict[str, Any]:
        """The text decoder's keywords, as the model would have made them with these images."""
        embeddings = given["inputs_embeds"].clone()
        own = torch.zeros(embeddings.shape[:2], dtype=torch.bool, device=embeddings.device)
        for span, features in self.runs:
            embeddings[0, span], own[0, span] = features.embeddings.to(embeddings), True
        changed: dict[str, Any] = {"inputs_embeds": embeddings}
        if deep := list(zip(*(features.deep for _, features in self.runs), strict=True)):
            levels = [torch.cat(parts).to(embeddings) for parts in deep]
            changed |= {"visual_pos_masks": own, "deepstack_visual_embeds": levels}
        if self.starts is not None:
            positions, plain = self.starts[:-1].repeat(3, 1), given["position_ids"]
            for span, features in self.runs:
                positions[:, span] += features.offsets  # type: ignore[arg-type]
            changed["position_ids"] = positions[:, None].to(plain) + plain[0, 0]
        return given | changed


def take_images(shadow: Any) -> None:
    """Make the images of a pass reach the shadow's text decoder."""

    def merge(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        images = current_pass().images
        return None if images is None else (args, images.decoder_inputs(kwargs))

    body_of(shadow).get_decoder().register_forward_pre_hook(merge, with_kwargs=True)
