"""The plan that makes a named context: what `pipe.compress` or `pipe.update` would give."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...compress.options import PrefillOptions
from ...config import remembered_config, resolve
from ...engine.engine import Engine
from ...frontend.documents import compress_documents, is_updatable, update
from ...frontend.lengths import capacity
from ...frontend.source import parse_source, resolved
from ...kv.config import CompressionConfig
from ...kv.context import CompressedContext
from ..errors import refused
from ..protocols.fields import NewContext
from ..storage.memory import Need
from ..storage.named import Named
from .footprint import Footprint
from .tickets import Demand, Plan


@dataclass(frozen=True)
class Making:
    engine: Engine
    request: NewContext
    config: CompressionConfig
    reading: PrefillOptions

    def text(self) -> Plan:
        engine, request = self.engine, self.request
        text = request.text or [message.for_template() for message in request.messages or ()]
        engine.check(source := resolved(engine, parse_source(engine, text, self._options())))
        need = partial(Need, Footprint.of(engine, source.config, self.reading).reading(source.n_tokens))
        return self._plan(lambda maker: engine.read(source), need, source.n_tokens)

    def documents(self, named: Named | None, old: CompressedContext | None) -> Plan:
        """`old` is the `named` context that is to be updated, with its entries, which no plan may hold."""
        engine, prompts, given = self.engine, self.engine.prompts, self._options()
        documents = self.request.documents or self.request.update or {}
        if old is not None and not is_updatable(old):
            raise refused("update", "needs a context that was made from documents")
        config = self.config if old is None else remembered_config(engine.runner, old, {}, {})
        engine.check_config(config, self.reading)
        most = capacity(engine, config, self.reading)
        texts: list[Any] = [prompts.excerpt(text, most) for text in documents.values() if text]
        lengths = [len(prompts.encode(prompts.escape(text))) for text in texts]
        n_tokens = sum(lengths) + (old.n_tokens if old else 0)
        footprint = Footprint.of(engine, resolve(engine.runner, config, [0] * n_tokens), self.reading)
        work = Need(2 * footprint.context(n_tokens) + footprint.reading(max([1, *lengths])))  # the parts, and the whole
        if named is None:
            return self._plan(lambda maker: compress_documents(engine, documents, given), lambda: work, sum(lengths))
        own = {name: given[name] for name in ("allow_special_tokens", "prefill_chunk_size", "seed", "progress")}
        plan = self._plan(
            lambda maker: update(engine, named.open(maker), documents, {}, own),
            lambda: named.need() + work,
            sum(lengths),
        )
        return replace(plan, named=named)

    def _options(self) -> dict[str, Any]:
        config, reading = self.config, self.reading
        press = {"ratio": config.ratio or None} if "press" in config.chosen else {"press": config.press}
        return {
            **press,
            **{name: getattr(config, name) for name in ("budget", "max_cache_bytes", "bits")},
            **{name: getattr(self.request, name) for name in ("enable_thinking", "allow_special_tokens")},
            **{"prefill_chunk_size": reading.chunk_size, "seed": reading.seed, "progress": reading.progress},
        }

    def _plan(self, make: Callable[[Hashable], CompressedContext], need: Callable[[], Need], n_tokens: int) -> Plan:
        exclusive = not self.engine.can_share(self.config, self.reading)
        return Plan(lambda maker: (make(maker), 0, ()), Demand(need), object(), n_tokens, n_tokens, exclusive)
