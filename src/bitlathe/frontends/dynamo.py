"""Our calls as Dynamo traces them. Each becomes an operator of its graph, if it can.

Dynamo traces `joined`, which describes the arguments by plain constants, and so gets guards for those. It runs
`_recorded` for real, and that adds a guard for all else that the user's function reads.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from bitlathe.frontends.kernels.specialisations import state_of
from bitlathe.frontends.operators import applied, key_of, operand, recording_of
from bitlathe.frontends.recording import Operand, Recording
from bitlathe.frontends.under_torch import ENTRIES, KNOWN
from bitlathe.frontends.weight import Weight

_NUMBERS: Final = int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool


def joined(entry: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any] | None:
    """The call's result in a tuple, or None if it must break the graph."""
    kinds: list[tuple[Any, ...]] = []
    tensors = []
    for key, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            # A weight fixes all of a linear layer's sizes but its rows, so to fix them here costs no recompiling.
            free = value.dim() - ENTRIES[entry].takes_any_rows
            shape = [guard_scalar(n) if at >= free or has_static_value(n) else None for at, n in enumerate(value.shape)]
            kinds.append((key, "tensor", value.dtype, tuple(shape)))
        elif isinstance(value, Weight):
            tensors.append(value._tensor)
            kinds.append((key, "weight", value._key))
        elif key == 0 and entry.endswith("__call__") and _is_constant(grid := getattr(value, "_grid", None)):
            kinds.append((key, "callee", value._key, grid))
        elif _is_constant(value):
            kinds.append((key, "constant", value))
        else:
            return None
    wanted = tuple([at for at, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()])
    if (found := _recorded(entry, tuple(kinds), wanted)) is None:
        return None
    return (applied(found, tensors, has_gradients=len(wanted) > 0),)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return type(value) is tuple and all([_is_constant(each) for each in value])  # noqa: C419
    return (
        has_static_value(value)
        if isinstance(value, _NUMBERS)
        else value is None or isinstance(value, str | torch.dtype)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _recorded(entry: str, kinds: tuple[tuple[Any, ...], ...], wanted: tuple[int, ...]) -> tuple[Any, ...] | None:
    try:
        arguments = {key: _argument(*kind) for key, *kind in kinds}
        operands = [each for each in arguments.values() if isinstance(each, Operand)]
        first, *others = (operand.shape for operand in operands)
        if None in (*first[-1 if ENTRIES[entry].takes_any_rows else 0 :], *(n for shape in others for n in shape)):
            return None  # To fix the sizes would recompile all the rest of the graph for each.
        callee = arguments[0] if entry.endswith("__call__") else None
        state = state_of(callee, {}).freeze() if callee else None
        # Until its graph ends, Dynamo puts off changes to Python's objects, and does not see a captured array.
        if state and (state.has_arrays or _has_pending_changes()):
            return None
        recording = recording_of(entry, arguments, wanted)
    except Exception:  # After the break, the call raises whatever is the user's to know.
        return None
    _guard(recording, lambda: not state or not state.change(state_of(arguments[0], {})))
    return key_of(recording), recording.returns_tuple, tuple(recording.written)


def _argument(kind: str, *parts: Any) -> Any:
    match kind, parts:
        case "tensor", (dtype, shape):
            return operand(dtype, shape)
        case "weight", (key,):
            return Operand(KNOWN[key].format, KNOWN[key].shape)
        case "callee", (key, grid):
            return KNOWN[key] if grid is None else KNOWN[key][grid]
    return parts[0]


def _has_pending_changes() -> bool:
    effects = InstructionTranslator.current_tx().output.side_effects
    existing = (
        v
        for v in effects.id_to_variable.values()
        if isinstance(v.mutation_type, AttributeMutationExisting | ValueMutationExisting)
    )
    return any(map(effects.is_modified, existing))


def _guard(recording: Recording, holds: Callable[[], bool]) -> None:
    """The guard also keeps the recording for as long as the compiled code may name it."""

    def add(builder: Any, guard: Any) -> None:
        text = [f"all that {recording.name} reads is as it was"]
        builder.guard_manager.root.add_lambda_guard(lambda _: bool(recording) and holds(), text, guard.user_stack)

    install_guard(GlobalStateSource().make_guard(add))
