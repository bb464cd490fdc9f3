"""Taking over one attention call of a model that is not a shadow, without touching the model."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ...internals.transformers import wrapped_attention
from ...model.attention import Call
from ...support.switch import SharedSwitch

Handler = Callable[[Call, Callable[..., Any]], tuple[Tensor, Tensor | None]]
"""Takes the call and the model's own function. Gives the output [B, T, H·G, dv], and the weights if it has them."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.handlers: dict[Hashable, Handler] = {}
        self.call: Any = None
        """The `ModelCall` that is running under our hooks."""


this_thread = _Thread()


def intercept(block: Hashable, handler: Handler) -> None:
    """`handler` gets this thread's next attention call of the block, which is a module or a layer number."""
    if block not in this_thread.handlers:
        _wrapped.__enter__()
    this_thread.handlers[block] = handler


def withdraw(block: Hashable) -> Handler | None:
    if (handler := this_thread.handlers.pop(block, None)) is not None:
        _wrapped.__exit__()
    return handler


def _wrap(own: Callable[..., Any]) -> Callable[..., Any]:
    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
        call = Call(module, query, key, value, attention_mask, kwargs)
        handler = withdraw(module) or withdraw(getattr(module, "layer_idx", None))
        return call.run(own) if handler is None else handler(call, own)

    return lambda *args, **kwargs: (attention if this_thread.handlers else own)(*args, **kwargs)


# Transformers' attention functions are wrapped only while some thread waits for a call, and other threads pass through.
_wrapped = SharedSwitch(functools.partial(wrapped_attention, _wrap))
