"""The engine's second implementation, for the models, presses and callers that need a real Transformers `Cache`."""

from collections.abc import Callable, Sequence

from ...compress.growth import Growth, for_presses
from ...compress.method import Method
from ...compress.options import PrefillOptions, Timing
from ...engine.engine import Engine
from ...inputs.prompts import ContextPrompt
from ...kv.config import CompressionConfig
from ...kv.context import CompressedContext
from ...support.memo import Clock
from . import prefill
from .context import CacheContext


class CompatibleEngine(Engine):
    """Holds a context in a `Cache` where it has to, and leaves all others to the `Engine`."""

    def limitation(
        self, config: CompressionConfig, options: PrefillOptions, context: CompressedContext | None = None
    ) -> str:
        held = "it is held in a Transformers Cache" if isinstance(context, CacheContext) else ""
        return prefill.reason(self.runner, config, options) or held

    def check(
        self, config: CompressionConfig, options: PrefillOptions, n_tokens: int, base: CompressedContext | None = None
    ) -> int:
        end = super().check(config, options, n_tokens, base)
        prefill.check(self.runner, config, options)
        return end

    def adopt(self, context: CompressedContext, allow_other_weights: bool = False) -> CompressedContext:
        self.check_maker(context, allow_other_weights)
        prefill.check_context(self.runner, context)
        return context if isinstance(context, CacheContext) else super().adopt(context, allow_other_weights=True)

    def under(self, context: CompressedContext, decode_press: Method) -> CompressedContext:
        if isinstance(context, CacheContext):
            raise ValueError("press cannot apply to a context that is already compressed: give it to compress()")
        return super().under(context, decode_press)

    def rewound(self, context: CompressedContext, n_tokens: int, growth: Callable[[], Growth]) -> CompressedContext:
        if isinstance(context, CacheContext):
            raise ValueError("a context that is held in a Transformers Cache needs a question: give one, or the text")
        return super().rewound(context, n_tokens, growth)

    def read(
        self, prompt: ContextPrompt, configs: Sequence[CompressionConfig], options: PrefillOptions, clock: Clock
    ) -> list[tuple[CompressedContext, Timing]]:
        reasons = [self.limitation(config, options) for config in configs]
        others = [config for config, reason in zip(configs, reasons, strict=True) if not reason]
        made = (
            (prefill.fill(self.runner, c, options.cache), t) for c, t in super().read(prompt, others, options, clock)
        )
        return [
            self._read_on_cache(prompt, config, options, clock, reason) if reason else next(made)
            for config, reason in zip(configs, reasons, strict=True)
        ]

    def _read_on_cache(
        self, prompt: ContextPrompt, config: CompressionConfig, options: PrefillOptions, clock: Clock, reason: str
    ) -> tuple[CompressedContext, Timing]:
        compressor = self.growth(config, options).compressor
        if config.press is not None and not config.method.needs_heads:
            self.runner.warn_if_expanded(reason)
        began = clock.now()
        with for_presses(self.device):
            return self._finished(prefill.compress(compressor, prompt, config, options)), Timing(clock.now() - began)
