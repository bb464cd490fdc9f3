"""Taking over a context from a file, from another process, or from this model as it was before a change."""

import warnings
from dataclasses import replace

from ..compress.contexts import growing
from ..compress.encoding import ropes
from ..kv.context import CompressedContext
from ..kv.encoded import with_ropes
from ..kv.identity import ModelIdentity
from ..kv.quantized import StoredEntries
from ..kv.segments import Layers
from ..model.layers.mixers import adopt_state
from ..model.runner import Runner


def check_maker(context: CompressedContext, own: ModelIdentity) -> None:
    """Refuse a context that another model has made."""
    made, where = context.model, context.source or "this context"
    if not (made.whole and made.digest == own.digest):
        if difference := made.difference(own) or made.adapter_difference(own):
            raise ValueError(
                f"{where} was made by another model ({made.name}) than {own.name}: {difference}. "
                f"Compress the text again, or pass allow_other_weights=True (--allow-other-weights)"
            )
        if context.source and not made.comparable(own):
            message = f"{where} has format 1, which cannot tell quantised or offloaded models apart"
            warnings.warn(message, stacklevel=2)


def placed_on(runner: Runner, context: CompressedContext) -> CompressedContext:
    """On the model's devices and in its dtype."""
    foreign = f"{context.source or 'this context'} was made by another model ({context.model.name})"
    held, order = context.layers, {spec.index: i for i, spec in enumerate(runner.specs)}
    if held.keys() - order.keys():
        raise ValueError(f"{foreign}: its layers differ")
    image = getattr(runner.model.config, "image_token_id", None)  # which may lie beyond it
    if not all(0 <= token < runner.config.vocab_size for token in {*context.token_ids} - {image}):
        raise ValueError(f"{foreign}: it has a token outside the vocabulary of {runner.config.vocab_size}")

    def placed(number: int, stored: StoredEntries | None) -> StoredEntries:
        if stored is None or (entries := runner.adopted(order[number], stored)) is None:
            raise ValueError(f"{foreign}: its heads differ")
        return entries

    specs = [spec for i, spec in enumerate(runner.specs) if spec.index in held or i in runner.holding]
    sources = {s.index: s.index if s.index in held or s.source is None else s.source for s in specs}
    if held.segments and all(spec.index in held and spec.fits(held.first[spec.index]) for spec in specs):
        layers = held.map(placed)
    else:
        whole = {number: placed(number, held.get(source)) for number, source in sources.items()}
        if context.codec is not None:
            whole = with_ropes(whole, ropes(runner, context))
        # Other tensors than a file's may be a caller's, which no later context must count on.
        layers = Layers.of(whole, growing(runner) if context.source and context.codec is None else ())
    if (state := adopt_state(context.state, runner.mixers)) is None:
        raise ValueError(f"{foreign}: its state differs")
    if context.decode_press is not None:
        context.decode_press.post_init_from_model(runner.model)
    lengths = dict(zip(held, context.full_lengths, strict=True))
    full_lengths = [lengths[source] for source in sources.values()]
    return replace(context, layers=layers, full_lengths=full_lengths, state=state)
