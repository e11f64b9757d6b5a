"""A quantised weight as a tensor, which decodes its values when something needs them and refuses every write."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import numpy as np
import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from bitlathe.errors import BitlatheError

_PROPERTIES: Final = "shape dtype device layout ndim requires_grad grad is_cpu is_cuda is_meta is_nested is_sparse"
_METHODS: Final = "size dim numel nelement stride element_size is_floating_point is_contiguous __len__ __hash__"
_NEED_NO_VALUES: Final = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}
_SETS_TRAINING: Final = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)

WRITE_REFUSAL: Final = "a quantised weight cannot be changed in place. Assign a tensor to the layer's weight."
TRAINING_REFUSAL: Final = "a quantised weight cannot be trained. Train the float layer, and then quantise it."


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def read_only_in_graph(values: torch.Tensor) -> torch.Tensor:
    """In a graph that is being traced, make any later write to the values, or to a view of them, an error."""
    if isinstance(values, FunctionalTensor):
        torch._freeze_functional_tensor(values.elem)
    return values


class ReadOnly(torch.Tensor):  # type: ignore[misc]
    """A tensor that is decoded on demand and refuses writes, through its views and NumPy's too."""

    _make: Callable[[], torch.Tensor]

    def __new__(
        cls,
        shape: Sequence[int],
        example: torch.Tensor,
        make: Callable[[], torch.Tensor],
        strides: Sequence[int] | None = None,
    ) -> "ReadOnly":
        tensor: ReadOnly = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=example.dtype, device=example.device
        )
        tensor._make = make
        return tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if function in _SETS_TRAINING:
            if all([*args[1:], *kwargs.values()]):
                raise BitlatheError(TRAINING_REFUSAL)
            return args[0]
        if function in (torch.Tensor.data.__get__, torch.Tensor.detach):
            return cls(args[0].shape, args[0], args[0]._make, args[0].stride())
        if function is torch.Tensor.__dlpack__:
            raise BitlatheError("a quantised weight cannot lend its memory, which could be written. Pass its clone().")
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        is_in_place = name == "__set__" or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and any(isinstance(first, cls) for first in tree_leaves(args[:1])):
            raise BitlatheError(WRITE_REFUSAL)
        decoded: list[tuple[torch.Tensor, int]] = []

        def values_of(tensor: ReadOnly) -> torch.Tensor:
            with torch.inference_mode(False):  # So that they have a version, which counts any other kind of write.
                values = made.clone() if (made := tensor._make()).is_inference() else made
            decoded.append((values, values._version))
            return values

        def protected(result: torch.Tensor | np.ndarray[Any, Any]) -> Any:
            if isinstance(result, np.ndarray):
                result.flags.writeable = result.flags.owndata
            elif any(torch._C._is_alias_of(result, values) for values, _ in decoded):
                return cls(result.shape, result, lambda: result, result.stride())
            return result

        args, named = tree_map_only(cls, values_of, (args, kwargs or {}))
        results = function(*args, **named)
        if any(values._version != version for values, version in decoded):
            raise BitlatheError(WRITE_REFUSAL)
        return results if name == "__reduce_ex__" else tree_map_only((torch.Tensor, np.ndarray), protected, results)
