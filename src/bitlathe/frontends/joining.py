"""Calls that become operators of PyTorch's, when Dynamo traces them or they need gradients."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from types import CodeType
from typing import Any, Final

from bitlathe.frontends.under_torch import ENTRIES, Entry, P, R, needs_gradients, opaque

_WRAPPERS: Final[set[CodeType]] = set()


def joining(
    repeat: Callable[..., Any] | None = None, writes: bool = False, takes_any_rows: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Like `opaque`, but the call is an operator if Dynamo is tracing it or it needs gradients, and it can be recorded.

    `repeat` is tried first, with the same arguments, and gives NotImplemented unless it has made the call.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        ENTRIES[key := function.__qualname__] = Entry(function, writes, takes_any_rows)

        @opaque
        @wraps(function)
        def apart(*args: P.args, **kwargs: P.kwargs) -> Any:
            return _operators().with_gradients(key, args, kwargs) if needs_gradients() else function(*args, **kwargs)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            if (state := _dynamo_state()) == "tracing":
                from bitlathe.frontends.dynamo import joined

                if (results := joined(key, args, kwargs)) is not None:
                    return results[0]
            elif repeat and not state and (result := repeat(*args, **kwargs)) is not NotImplemented:
                return result
            return apart(*args, **kwargs)

        _WRAPPERS.add(call.__code__)  # type: ignore[attr-defined]
        return call

    return decorate


def _dynamo_state() -> str:
    """Whether Dynamo is "tracing" the caller's caller, or "watching" for frames to trace. It runs this as it traces."""
    if "torch._dynamo" not in sys.modules:
        return ""
    tracers, callback, skip_code = _dynamo_parts()
    if tracer := vars(tracers).get("current_tx"):
        for code in _WRAPPERS:  # After a break, it would compile the wrapper by itself, again for each function.
            skip_code(code)
        return "watching" if tracer.f_code in _WRAPPERS else "tracing"
    return "watching" if callback() else ""


@cache
def _dynamo_parts() -> tuple[Any, Callable[[], Any], Callable[[CodeType], None]]:
    from torch._C._dynamo.eval_frame import get_eval_frame_callback
    from torch._dynamo.eval_frame import skip_code
    from torch._dynamo.symbolic_convert import tls

    return tls, get_eval_frame_callback, skip_code


_dynamo_state._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _operators() -> Any:
    from bitlathe.frontends import operators

    return operators
