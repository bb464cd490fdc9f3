"""The engine's second implementation, for the models, presses and callers that need a real Transformers `Cache`."""

import warnings
from collections.abc import Callable, Sequence

from ...compress.compressor import Compressor
from ...compress.method import Method
from ...compress.options import PrefillOptions, Timing
from ...compress.pressing import for_presses
from ...compress.source import Source, sound
from ...engine.adopting import check_maker
from ...engine.cache import SequenceCeiling
from ...engine.engine import Engine
from ...inputs.prompts import ContextPrompt
from ...kv.config import CompressionConfig
from ...kv.context import CompressedContext
from ...support.memo import Clock
from . import prefill
from .context import CacheContext


class CompatibleEngine(Engine):
    """Holds a context in a `Cache` where it has to, and leaves all others to the `Engine`.

    Such a context can only be asked: it cannot grow, go back or share a model call.
    """

    def _enter(self, again: bool) -> None:
        super()._enter(again)
        if self.unsupported_reason and not again:
            name, reason = type(self.model).__name__, self.unsupported_reason
            warnings.warn(f"{name} answers one row at a time, on a Transformers Cache: {reason}", stacklevel=2)

    @property
    def unsupported_reason(self) -> str | None:
        """Why this model always runs on a `Cache`; None if it does not."""
        return self.runner.info.unsupported_reason

    def _reason(self, config: CompressionConfig, options: PrefillOptions, base: CompressedContext | None = None) -> str:
        """Why the context is held in a `Cache`; empty if it is not."""
        held = "it is held in a Transformers Cache" if isinstance(base, CacheContext) else ""
        return prefill.reason(self.runner, config, options) or held

    def read(self, source: Source) -> CompressedContext:
        if source.base is not None:
            return super().read(source)
        if not (reason := self._reason(source.config, source.reading)):
            return prefill.fill(self.runner, super().read(source), source.reading.cache)
        compressor = self.compressor(source.config, source.reading)
        if source.config.press is not None and not source.config.method.needs_heads:
            self.runner.warn_if_expanded(reason)
        with for_presses(self.device):
            return sound(self.runner, prefill.compress(compressor, source.prompt))

    def compress(
        self, prompt: ContextPrompt, configs: Sequence[CompressionConfig], options: PrefillOptions, timed: bool = False
    ) -> list[tuple[CompressedContext, Timing]]:
        alone = {i: Source(prompt, one, options) for i, one in enumerate(configs) if self._reason(one, options)}
        for source in alone.values():
            self.check_config(source.config, options)
            self.check(source)
        shared = iter(
            super().compress(prompt, [one for i, one in enumerate(configs) if i not in alone], options, timed)
        )

        def read_alone(source: Source) -> tuple[CompressedContext, Timing]:
            began = (clock := Clock(self.device if timed else None)).now()
            return self.read(source), Timing(clock.now() - began)

        return [read_alone(alone[i]) if i in alone else next(shared) for i in range(len(configs))]

    def adopt(self, context: CompressedContext, allow_other_weights: bool = False) -> CompressedContext:
        if not allow_other_weights:
            check_maker(context, self.identity)
        prefill.check_context(self.runner, context)
        return context if isinstance(context, CacheContext) else super().adopt(context, allow_other_weights=True)

    def under(self, context: CompressedContext, decode_press: Method) -> CompressedContext:
        if isinstance(context, CacheContext):
            raise ValueError("press cannot apply to a context that is already compressed: give it to compress()")
        return super().under(context, decode_press)

    def rewound(self, context: CompressedContext, n_tokens: int, again: Callable[[], Compressor]) -> CompressedContext:
        if isinstance(context, CacheContext):
            raise ValueError("a context that is held in a Transformers Cache needs a question: give one, or the text")
        return super().rewound(context, n_tokens, again)

    def check_config(
        self, config: CompressionConfig, options: PrefillOptions, base: CompressedContext | None = None
    ) -> None:
        super().check_config(config, options, base)
        prefill.check(self.runner, config, options)

    def check_images(self, config: CompressionConfig, options: PrefillOptions, token_ids: Sequence[int]) -> None:
        if self.runner.after_images(token_ids) and (reason := self._reason(config, options)):
            raise ValueError(f"images cannot be used here: {reason}")
        super().check_images(config, options, token_ids)

    def check_growth(self, config: CompressionConfig, base: CompressedContext | None = None) -> None:
        if reason := self._reason(config, PrefillOptions(), base):
            raise ValueError(f"this context cannot grow: {reason}")
        super().check_growth(config, base)

    def check_selector(self, source: Source, ceiling: SequenceCeiling | None) -> None:
        super().check_selector(source, ceiling)
        if reason := self._reason(source.config, source.reading, source.base):
            raise ValueError(f"selector cannot be used here: {reason}")

    def check_saving(self) -> None:
        if self.unsupported_reason:
            raise ValueError(f"this model's contexts cannot be saved: {self.unsupported_reason}")

    def why_not_apart(self, config: CompressionConfig) -> str:
        return self._reason(config, PrefillOptions()) or super().why_not_apart(config)

    def can_grow(self, config: CompressionConfig, options: PrefillOptions, base: CompressedContext | None) -> bool:
        return super().can_grow(config, options, base) and not self._reason(config, options, base)

    def can_cut(self, config: CompressionConfig, options: PrefillOptions, n_tokens: int) -> bool:
        return super().can_cut(config, options, n_tokens) and not self._reason(config, options)

    def can_draft(self, config: CompressionConfig, options: PrefillOptions, base: CompressedContext | None) -> bool:
        return super().can_draft(config, options, base) and not self._reason(config, options)

    def can_share(self, config: CompressionConfig, options: PrefillOptions) -> bool:
        return not self._reason(config, options)
