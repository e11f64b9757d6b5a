"""Calls of native code as PyTorch must see them: as operators where they can be, and else as opaque to its compiler.

Nothing here imports PyTorch, or its compiler, unless the caller has.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from typing import Any, Final, NamedTuple, ParamSpec, TypeVar
from uuid import uuid4
from weakref import WeakValueDictionary

P = ParamSpec("P")
R = TypeVar("R")

ENTRIES: Final[dict[str, "Entry"]] = {}
KNOWN: Final = WeakValueDictionary[str, Any]()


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


def needs_gradients() -> bool:
    """Within an opaque call, whether an argument needs a gradient."""
    return "torch" in sys.modules and _autograd().needs_gradients()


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
