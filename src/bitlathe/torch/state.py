"""A quantised weight as entries of a state dict: the tensors of a saved model, and one more for their metadata."""

import json
import math
from collections.abc import MutableMapping
from typing import Any, Final

import numpy as np
import torch

from bitlathe.checkpoints import layout
from bitlathe.checkpoints.files import parse_json
from bitlathe.checkpoints.shards import Raw
from bitlathe.checkpoints.stored import Stored
from bitlathe.decode.packing import Packing
from bitlathe.errors import FormatError, ModelError
from bitlathe.formats.codec import check_codes
from bitlathe.frontends.weight import codes_of, packed_bytes
from bitlathe.graph.ops.fixed_point import FixedPoint
from bitlathe.torch.packed import weight_in

_METADATA: Final = ".metadata"  # After the weight's own key. It is text as a tensor, since safetensors holds no other.

_INPUTS: Final = ".inputs"  # The scale and the zero point of a layer that is calibrated.
_OFFSETS: Final = ".offsets"
_NAME: Final = "weight"  # In the metadata, so that a key may be renamed.
_DTYPES: Final = {"U8": torch.uint8, "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
_REMEDY: Final = "Save it again from a quantised model."


def entries(key: str, packed: torch.Tensor, packing: Packing) -> dict[str, torch.Tensor]:
    encoded = codes_of(weight_in(packed, packing))
    stored = Stored(packing.shape, packing.format, encoded.rows)
    planes = dict(layout.planes(key, stored))
    tensors = {
        name: torch.tensor(np.ascontiguousarray(items).reshape(-1).view(np.uint8)).view(_DTYPES[planes[name].dtype])
        for name, _, items in layout.contents(key, stored, 0, encoded)
    }
    text = json.dumps(layout.metadata({_NAME: stored})).encode()
    return tensors | {key + _METADATA: torch.tensor([*text], dtype=torch.uint8)}


def take(key: str, state: MutableMapping[str, Any], packing: Packing) -> torch.Tensor:
    """Pack a weight from its entries in a state dict, and remove them."""

    def pop(name: str, dtype: str, items: int | None = None) -> Raw:
        tensor = state.pop(name, None)
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            raise ModelError(f"the state dict has no values for {name}. {_REMEDY}")
        if (tensor.dtype, tensor.shape) != (_DTYPES[dtype], shape := (items or tensor.numel(),)):
            raise ModelError(
                f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}, not {_DTYPES[dtype]} of {shape}. {_REMEDY}"
            )
        return Raw(dtype, shape, tensor.detach().cpu().contiguous().view(torch.uint8).numpy())

    metadata = parse_json(pop(key + _METADATA, "U8").read().tobytes(), key + _METADATA)
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ModelError(f"{key}{_METADATA} holds values that are not text. {_REMEDY}")
    format, shape = layout.declared(layout.entries_of(metadata, key, versions=("1", "3")).section(_NAME))
    if format != packing.format:
        raise FormatError(
            f"{key} was saved in {format}, but this layer is in {packing.format}. Quantise the model to {format} first."
        )
    if shape != packing.shape:
        raise ModelError(
            f"{key} was saved as a matrix of {shape}, but this layer has {packing.shape}. Check the model."
        )
    stored = layout.open_planes(lambda name, plane: pop(name, plane.dtype, plane.items), key, format, shape)
    return torch.from_numpy(packed_bytes(packing, lambda start, stop: check_codes(stored.read(start, stop), key)))


def calibration_entries(key: str, fixed: FixedPoint, offsets: torch.Tensor) -> dict[str, torch.Tensor]:
    return {key + _INPUTS: torch.tensor(fixed, dtype=torch.float64), key + _OFFSETS: offsets.cpu()}


def take_calibration(key: str, state: MutableMapping[str, Any], outputs: int) -> tuple[FixedPoint, torch.Tensor] | None:
    """Remove what `calibration_entries` gave, if it is there."""
    inputs, offsets = (state.pop(key + name, None) for name in (_INPUTS, _OFFSETS))
    if inputs is None and offsets is None:
        return None
    forms = [(getattr(each, "dtype", None), getattr(each, "shape", None)) for each in (inputs, offsets)]
    if forms == [(torch.float64, (2,)), (torch.float32, (outputs,))]:
        scale, zero = inputs.tolist()
        if 0 < scale < math.inf and zero in range(-128, 128):
            return FixedPoint(scale, int(zero)), offsets
    raise ModelError(f"{key}{_INPUTS} and {key}{_OFFSETS} are no calibration of {outputs} outputs. {_REMEDY}")
