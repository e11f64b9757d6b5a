"""Calls of native code as PyTorch must see them: opaque to `torch.compile`, and known to autograd.

Nothing here imports PyTorch, or its compiler, unless the caller has.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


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
