"""Calls of native code as PyTorch must see them: as operators where they can be, and else as opaque to its compiler.

Nothing here imports PyTorch, or its compiler, unless the caller has.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from types import CodeType
from typing import Any, Final, NamedTuple, ParamSpec, TypeVar
from uuid import uuid4
from weakref import WeakValueDictionary

P = ParamSpec("P")
R = TypeVar("R")

ENTRIES: Final[dict[str, "Entry"]] = {}
KNOWN: Final = WeakValueDictionary[str, Any]()
_WRAPPERS: Final[set[CodeType]] = set()


def opaque(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a public function that hands its arrays to native code.

    Inside `torch.compile` it breaks the graph, and runs as it is. If it reads a tensor that needs a gradient, a
    backward pass through its results, or through a tensor that it wrote, raises.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return _adapted(function)(*args, **kwargs)

    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    return call


class Entry(NamedTuple):
    """A public function, or the `__call__` of a user's own, that can be an operator of PyTorch's."""

    function: Callable[..., Any]
    writes: bool  # Whether it writes to its arrays, as a kernel does.
    takes_any_rows: bool  # Whether one graph serves every extent of its first argument but the last.


def known(value: object) -> str:
    """A key for an object in `KNOWN`. Dynamo guards on a key by its value, where it may not on an object."""
    KNOWN[key := uuid4().hex] = value
    return key


def joining(
    repeat: Callable[..., Any] | None = None, writes: bool = False, takes_any_rows: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Like `opaque`, but the call is an operator if Dynamo is tracing it or it needs gradients, and it can be recorded.

    `repeat` is tried first, with the same arguments, and gives None unless it has made the call in a quicker way.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        ENTRIES[key := function.__qualname__] = Entry(function, writes, takes_any_rows)

        @opaque
        @wraps(function)
        def apart(*args: P.args, **kwargs: P.kwargs) -> Any:
            return _operators().with_gradients(key, args, kwargs) if _needs_gradients() else function(*args, **kwargs)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            if (state := _dynamo_state()) == "tracing":
                from bitlathe.frontends.dynamo import joined

                if (results := joined(key, args, kwargs)) is not None:
                    return results[0]
            elif repeat and not state and (result := repeat(*args, **kwargs)) is not None:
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


def _needs_gradients() -> bool:
    return "torch" in sys.modules and _autograd().needs_gradients()


@cache
def _operators() -> Any:
    from bitlathe.frontends import operators

    return operators


def noting_reads() -> AbstractContextManager[Any]:
    """Within an opaque call, around code that reads tensors which are not its arguments, such as captured ones."""
    return _autograd().NotingReads() if "torch" in sys.modules else nullcontext()


def writing(arrays: Iterable[Any]) -> AbstractContextManager[Any]:
    """Within an opaque call, around native code that writes these arrays."""
    return _autograd().writing(arrays) if "torch" in sys.modules else nullcontext()


def _adapted(function: Callable[P, R]) -> Callable[P, R]:
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.skip_frame()  # After the break, Dynamo would go on to compile the wrapper.
        return partial(_untraced_run(), function)
    return partial(_autograd().run, function) if "torch" in sys.modules else function


@cache
def _untraced_run() -> Any:
    return sys.modules["torch._dynamo"].disable(_autograd().run)


@cache
def _autograd() -> Any:
    from bitlathe.frontends import autograd

    return autograd
