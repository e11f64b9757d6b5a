"""Finding the operators that Dynamo leaves out of its graphs, which no back end is ever told of.

It leaves out a whole function that breaks its graph inside a loop, or is recompiled too often.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Final

import torch
from torch._dynamo.eval_frame import skip_code
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode,
    _pop_mode_temporarily,
    _push_mode,
)
from torch.utils._pytree import tree_leaves

from bitlathe.errors import BitlatheError

REASON: Final = "Dynamo left it out of every graph"
_WHY: Final = "TORCH_LOGS=graph_breaks,recompiles says why"
_NO_WORK: Final = ("empty", "new_empty", "_unsafe_view")

Observer = Callable[[torch._ops.OpOverload, Sequence[torch.Tensor]], None]  # Of an operator and its operands.


class Uncompiled(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that shows its observer each operator that computes on tensors outside a compiled graph."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __enter__(self) -> None:
        _push_mode(self)  # The base class would also save and restore global flags, which threads would mix up.

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo would compile nothing.

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if isinstance(operator, torch._ops.OpOverload) and operator.namespace != "bitlathe":
            operands = [tensor for tensor in _tensors((args, kwargs)) if tensor.dim()]
            if operands and _tensors(result) and not (operator.is_view or operator.__name__.startswith(_NO_WORK)):
                self._observer(operator, operands)
        return result


def unobserved(graph: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled graph that `Uncompiled` does not look inside. Its own fallbacks are known already."""

    @wraps(graph)
    def run(*arguments: Any) -> Any:
        if not isinstance(_get_current_dispatch_mode(), Uncompiled):
            return graph(*arguments)
        with _pop_mode_temporarily():
            return graph(*arguments)

    return run


def enforcing(compiled: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """A compiled function whose every call keeps to `fallback` and the formats, even if Dynamo compiles nothing."""
    if options.get("fallback") is False:
        return _observed(compiled, _forbid)
    return _observed(compiled, _forbid_layers) if options.get("weights") or options.get("activations") else compiled


def _observed(compiled: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    @wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        with Uncompiled(observer):
            return compiled(*args, **kwargs)

    skip_code(call.__code__)  # type: ignore[attr-defined]
    call._torchdynamo_wrapper_id = id(call)  # type: ignore[attr-defined]  # Compiling it again unwraps it.
    return call


def _forbid(operator: torch._ops.OpOverload, _: Sequence[torch.Tensor]) -> None:
    raise BitlatheError(f"{operator} ran in PyTorch, which fallback=False forbids: {REASON}. {_WHY}.")


def _forbid_layers(operator: torch._ops.OpOverload, operands: Sequence[torch.Tensor]) -> None:
    """Refuse a forward operator on a float weight. Embeddings, backward passes and optimisers always use those."""
    bases = (operand if operand._base is None else operand._base for operand in operands)
    is_layer = any(isinstance(base, torch.nn.Parameter) and base.dim() > 1 for base in bases)
    is_forward = torch._C._current_graph_task_id() < 0 and not operator._schema.is_mutable
    if is_layer and is_forward and "embedding" not in operator.__name__:
        raise BitlatheError(
            f"{operator} ran on a weight that was not quantised: {REASON}. {_WHY}. "
            "Or use bitlathe.torch.quantize, which needs no graph."
        )


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
