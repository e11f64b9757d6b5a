"""A layer's experts, which a checkpoint may hold in one tensor, as a matrix for each expert and projection."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Final

from bitlathe.checkpoints.assemble import select_rows
from bitlathe.checkpoints.shards import WIDE_FLOATS, Raw, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Openers
from bitlathe.errors import FormatError, ModelError

_STACKED: Final = re.compile(r"(.+\.experts)\.((?:gate_up|down)_proj\..+)")
_SINGLE: Final = re.compile(r"(.+\.experts\.\d+)\.(gate_up|down)_proj\.(weight|bias)")
MOST_EXPERTS: Final = 1 << 14


def unstacked(name: str, raw: Raw) -> Iterator[tuple[str, Raw]]:
    """Each expert's slice of a tensor that stacks them along its first axis. Any other tensor stays whole."""
    if not (match := _STACKED.fullmatch(name)):
        yield name, raw
    elif not raw.shape or not 0 < raw.shape[0] <= MOST_EXPERTS:
        raise ModelError(f"{name} has shape {raw.shape}, whose first axis cannot be the experts. Download it again.")
    else:
        yield from ((f"{match[1]}.{expert}.{match[2]}", raw.at(expert)) for expert in range(raw.shape[0]))


def unfused(openers: Openers, shards: Shards, is_interleaved: bool) -> Iterator[tuple[str, Callable[[], Stored]]]:
    """The openers, with each expert's `gate_up_proj` as two: its halves, or else its even and its odd outputs."""

    def outputs(name: str, half: int | None) -> Stored:
        is_transposed = name.endswith(".weight") and _is_transposed(name.rsplit(".", 2)[0], shards.tensors)
        if is_transposed and shards.tensors[name].dtype not in WIDE_FLOATS:
            raise FormatError(
                "quantised experts that are stored as [inputs, outputs] are not implemented. "
                "Use the unquantised model, or a GGUF file of it."
            )
        stored = shards.get(name, WIDE_FLOATS).transposed() if is_transposed else openers[name]()
        if half is None:
            return stored
        if not stored.shape or stored.shape[0] % 2:
            raise FormatError(f"an expert of shape {stored.shape} cannot be cut into gate and up. Download it again.")
        count = stored.shape[0] // 2
        rows = range(half, 2 * count, 2) if is_interleaved else range(half * count, (half + 1) * count)
        return shards.tensors[name].transposed(rows) if is_transposed else select_rows(stored, rows, name)

    for name, opener in openers.items():
        if not (match := _SINGLE.fullmatch(name)):
            yield name, opener
        elif match[2] == "down":
            yield name, partial(outputs, name, None)
        else:
            for half, part in enumerate(("gate_proj", "up_proj")):
                yield f"{match[1]}.{part}.{match[3]}", partial(outputs, name, half)


def _is_transposed(expert: str, tensors: Mapping[str, Raw]) -> bool:
    """Whether a fused expert is stored as [inputs, outputs]. Its two shapes fit each other in only one way."""
    match [tensors[name].shape for part in ("gate_up", "down") if (name := f"{expert}.{part}_proj.weight") in tensors]:
        case [(width, both), (hidden, outputs)]:
            return (width, both) == (outputs, 2 * hidden)
    return False
