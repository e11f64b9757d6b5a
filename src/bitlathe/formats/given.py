"""A quantised matrix from a user's own codes and scales, none of which is changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bitlathe.errors import FormatError
from bitlathe.formats.codec import Array, Encoded, code_type, encoded_as
from bitlathe.formats.elements import Element, Float, Int, Table, declared_values
from bitlathe.formats.format import Format, Shape


def given_matrix(format: Format, given: Mapping[str, Any], shape: Shape, name: str = "the weight") -> Encoded:
    """`given` has the "codes", and each part as an array, or as another such mapping if it has parts of its own."""
    if given.keys() != {"codes", *format.parts}:
        raise FormatError(
            f"{name} in {format} consists of {', '.join(('codes', *format.parts))}, but has "
            f"{', '.join(map(str, given)) or 'nothing'}. Give a part that has parts itself as a dict of them."
        )
    array, wanted = given["codes"], (shape[0], format.element.code_count(shape[1]))
    if array.shape != wanted and (array.ndim == 2 or wanted[1] > 1 or array.size != wanted[0]):
        raise FormatError(f"{name} has shape {array.shape}, but needs {wanted}. Check its format's group.")
    parts = {
        role: given_matrix(
            part, own if isinstance(own, Mapping) else {"codes": own}, format.part_shape(shape), f"the {role} of {name}"
        )
        for role, part, own in ((role, part, given[role]) for role, part in format.parts.items())
    }
    return encoded_as(format, _codes(array.reshape(wanted), format.element, name), parts, shape[1])


def _codes(array: Array, element: Element, name: str) -> Array:
    """Floats are values. Integers are values too for an `Int` or a wide float, and otherwise are codes."""
    if isinstance(element, Float) and element.is_wide:
        with np.errstate(over="ignore"):
            codes = array.astype(element.numpy)
        is_kept = codes.astype(float) == array.astype(float)
    elif array.dtype.kind in "iub" and not isinstance(element, Int):
        count = len(element.values) if isinstance(element, Table) else 1 << element.bits
        codes, is_kept = array.astype(code_type(element)), (array >= 0) & (array.astype(float) < count)
    elif element.is_scalar:
        values = declared_values(element)
        order = np.argsort(values, kind="stable").astype(np.uint8)
        codes = order.take(np.searchsorted(values[order], array.astype(np.float32)), mode="clip")
        is_kept = values[codes] == array.astype(float)
    else:
        raise FormatError(f"{name} has codes of {array.dtype}. Those of {element} are integers.")
    if not is_kept.all():
        raise FormatError(
            f"{name} has {array[~is_kept][0]}, which {element} cannot hold exactly. "
            "Round it first, or declare a format that holds it."
        )
    return codes
