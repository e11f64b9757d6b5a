"""Quantising without calibration: choose each block's scale, and then the nearest codes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Final, Literal, TypeAlias, get_args

import numpy as np

from bitlathe.errors import FormatError
from bitlathe.formats.codebooks import Tables
from bitlathe.formats.codec import Array, Encoded, check_finite, code_type, decode, encoded_as, spread
from bitlathe.formats.elements import E8M0, Float, code_values, declared_values
from bitlathe.formats.format import BUILT_IN, Format
from bitlathe.formats.rotation import rotated
from bitlathe.formats.rounding import levels_of, nearest_codes, nearest_values, shortfall_of
from bitlathe.quantisers.columns import rounded_columns
from bitlathe.quantisers.fitting import Fit, error_weights, fit_range, fit_search
from bitlathe.quantisers.spread import block_sums, spread_fits

Method: TypeAlias = Literal["nearest", "search"]

# The working arrays stay in cache, and threads seldom wait for Python's lock. Rows that were a power of two apart would
# share the cache's sets.
_CHUNK_ELEMENTS: Final = 250_000
_F32: Final = Float(8, 23)


def checked_method(method: object) -> Method | None:
    if method is None or (isinstance(method, str) and method in get_args(Method)):
        return method  # type: ignore[return-value]
    raise FormatError(f"unknown method {method!r:.40}. Use 'nearest' or 'search', or leave it out.")


def usual_method(format: Format) -> Method:
    """A format's default method. MX and NVFP4 specify their scales, and at 8 bits a search gains next to nothing."""
    if format.scale and isinstance(format.scale.group, tuple):  # As in a stack of matrices, each with its own scale.
        format = replace(format, scale=replace(format.scale, group="tensor"))
    is_specified = format.scale == Format(E8M0) or format == BUILT_IN["nvfp4"]
    return "nearest" if is_specified or format.element.bits >= 8 * format.element.size else "search"


def encode(values: Array, format: Format, method: Method | None = None, name: str = "the weight") -> Encoded:
    check_finite(values, name)
    if format.is_scaled and values.dtype.itemsize > 4:
        values = _narrow(values, _F32, f"{name} has values")
    encoded = _encode(as_stored(values, format, name), format, method or usual_method(format), name, "has values")
    if encoded.scale is None:
        return encoded
    reach = float(np.abs(decode(encoded.scale)).max(initial=0)) * float(np.abs(levels_of(format.element).values).max())
    if reach > _F32.largest / 4 and not np.isfinite(decode(encoded)).all():
        raise FormatError(f"{name} has values that {format} rounds to beyond f32's range. Scale them down.")
    return encoded


def as_stored(values: Array, format: Format, name: str) -> Array:
    """The values that a format rounds: those given, or their rotation."""
    if not format.rotation:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        values = rotated(values, format.rotation_block(values.shape[1]))
    if not np.isfinite(values).all():
        raise FormatError(f"{name} has values that {format} rotates to beyond f32's range. Scale them down.")
    return values


def choose_parts(
    values: Array, format: Format, method: Method, name: str, importance: Array | None = None
) -> dict[str, Encoded]:
    """The scales, and any zero points or minimums. A search weighs each column's error by its `importance`."""
    assert format.scale
    searches = method == "search" and format.scale.element != E8M0
    wanted, tables = _least_error(values, format, _candidates(values, format, searches, importance), importance)
    parts = {"scale": _scales(wanted.scale, format.scale, name)}
    if format.table:
        parts["table"] = Encoded(format.table, tables)
    if format.minimum:
        parts["minimum"] = _encode(wanted.origin, format.minimum, "nearest", name, "needs minimums")
    if format.zero:
        zeros = -wanted.origin / _divisors(decode(parts["scale"]))
        parts["zero"] = _encode(zeros, format.zero, "nearest", name, "needs zero points")
    if method == "search" and not format.scale.element.is_wide and format.element.is_scalar:
        parts["scale"] = _best_neighbours(values, format, parts, importance)
    return parts


def _fit_extremes(values: Array, format: Format, searches: bool, importance: Array | None) -> Fit:
    shape = format.part_shape((len(values), values.shape[1]))
    wanted = Fit(np.zeros(shape), np.zeros(shape))
    for rows, blocks, weights in _blocks(values, format, importance):
        with np.errstate(all="ignore"):  # A candidate that overflows, or divides by zero, is never the best.
            fit = fit_search(blocks, error_weights(blocks, weights), format) if searches else fit_range(blocks, format)
        wanted.scale[rows], wanted.origin[rows] = (each.reshape(-1, shape[1]) for each in fit)
    return wanted


def _candidates(values: Array, format: Format, searches: bool, importance: Array | None) -> list[tuple[Fit, int]]:
    """The fits that each block chooses among, each with the number of its table."""
    element = format.element
    if isinstance(element, Tables):
        singles = (replace(format, element=table, table=None, zero=None) for table in element.tables)
        return [(_fit_extremes(values, each, searches, importance), at) for at, each in enumerate(singles)]
    if not values.size or (element.is_scalar and not (searches and format.rotation)):
        return [(_fit_extremes(values, format, searches, importance), 0)]
    extremes = [_fit_extremes(values, format, False, None)] if element.is_scalar else []
    return [(fit, 0) for fit in (*spread_fits(values, format, searches), *extremes)]


def _least_error(
    values: Array, format: Format, candidates: list[tuple[Fit, int]], importance: Array | None
) -> tuple[Fit, Array]:
    """For each block, the best candidate's fit and table."""
    shape, best = (len(values), values.shape[1]), np.zeros(candidates[0][0].scale.shape, int)

    def error(fit: Fit, table: int) -> Array:
        parts = {"scale": fit.scale, "minimum": fit.origin, "table": np.full(best.shape, table)}
        with np.errstate(over="ignore"):
            squares = rounded_columns(values, format, parts, importance).squared_errors()
        return block_sums(squares if importance is None else squares * importance, format, shape)

    if len(candidates) > 1 and values.size:
        best = np.nan_to_num([error(*each) for each in candidates], nan=np.inf).argmin(axis=0)
    fits, tables = zip(*candidates, strict=True)
    scales, origins = (np.take_along_axis(np.array(each), best[None], 0)[0] for each in zip(*fits, strict=True))
    return Fit(scales, origins), np.take(tables, best).astype(np.uint8)


def unscaled(values: Array, shared: Mapping[str, Array]) -> Array:
    """What is left to round to the element, given the decoded parts that each value has."""
    with np.errstate(over="ignore"):
        ratios = (values - shared["minimum"] if "minimum" in shared else values) / _divisors(shared["scale"])
        return np.asarray(ratios + shared["zero"] if "zero" in shared else ratios, np.float32)


def rescaled(levels: Array, shared: Mapping[str, Array]) -> Array:
    """Apply the decoded zero point, scale and minimum to an element's levels. The inverse of `unscaled`."""
    return np.asarray((levels - shared.get("zero", 0)) * shared["scale"] + shared.get("minimum", 0))


def _encode(values: Array, format: Format, method: Method, name: str, subject: str) -> Encoded:
    element = format.element
    if isinstance(element, Float) and element.is_wide:
        return Encoded(format, _narrow(values, element, f"{name} {subject}"))
    if not format.is_scaled:
        if isinstance(element, Float) and element.signed and np.abs(values).max(initial=0) > element.largest:
            raise _overflow(values, element, f"{name} {subject}")
        return Encoded(format, nearest_codes(values.clip(-_F32.largest, _F32.largest).astype(np.float32), element))
    parts, codes = choose_parts(values, format, method, name), np.empty(values.shape, np.uint8)
    decoded = {role: decode(part) for role, part in parts.items()}
    if not element.is_scalar:
        empty = np.zeros((len(values), element.code_count(values.shape[1])), code_type(element))
        codes = rounded_columns(values, format, decoded, None).result() if values.size else empty
        return encoded_as(format, codes, parts, values.shape[1])
    for rows, block_rows in _chunks(values, format):
        chunk = values[rows] if values.dtype == np.float64 else values[rows].astype(np.float32, copy=False)
        shared = {role: spread(part[block_rows], format, chunk.shape) for role, part in decoded.items()}
        codes[rows] = nearest_codes(unscaled(chunk, shared), element)
    return encoded_as(format, codes, parts)


def _scales(wanted: Array, format: Format, name: str) -> Encoded:
    """Encode scales. Near zero, where a format is coarse, they round up, so as not to clip or erase a block."""
    scales = _encode(wanted, format, "nearest", name, "needs scales")
    sizes, is_wide = np.abs(decode(scales)).astype(float), format.element.is_wide
    short = sizes * (1 + shortfall_of(format.element)) < np.abs(wanted)
    if is_wide:
        scales.codes.view(f"u{scales.codes.itemsize}")[short] += 1
    elif short.any():
        levels, own = levels_of(format.element), code_values(format.element)[scales.codes]
        for step in (-1, 1):
            codes = levels.codes.take(np.searchsorted(levels.values, own) + step, mode="clip")
            is_larger = short & (decode(replace(scales, codes=codes)) * np.sign(wanted) > sizes)
            scales.codes[is_larger] = codes[is_larger]
    return scales


def _best_neighbours(values: Array, format: Format, parts: Mapping[str, Encoded], importance: Array | None) -> Encoded:
    """For each scale of few bits, the best of its code and the two beside it, by the block's weighted error."""
    scale, decoded = parts["scale"], {role: decode(part) for role, part in parts.items()}
    is_finite = np.isfinite(declared_values(scale.format.element))
    tried = [scale.codes]
    for step in (-1, 1):
        codes = (scale.codes.astype(int) + step).clip(0, len(is_finite) - 1)
        tried.append(np.where(is_finite[codes], codes, scale.codes).astype(np.uint8))
    candidates, errors = [decode(replace(scale, codes=codes)) for codes in tried], np.zeros((len(tried), *scale.shape))
    for rows, blocks, weights in _blocks(values, format, importance):
        peaks, weights = _divisors(np.abs(blocks).max(axis=0)), error_weights(blocks, weights)
        for candidate, error in zip(candidates, errors, strict=True):
            shared = {role: part[rows].ravel() for role, part in (decoded | {"scale": candidate}).items()}
            with np.errstate(over="ignore", invalid="ignore"):
                misses = (rescaled(nearest_values(unscaled(blocks, shared), format.element), shared) - blocks) / peaks
                squares = weights * misses * misses
            error[rows] = np.nan_to_num(squares.sum(axis=0), nan=np.inf).reshape(-1, scale.shape[1])
    return replace(scale, codes=np.choose(errors.argmin(axis=0), tried))


def _chunks(values: Array, format: Format) -> Iterator[tuple[slice, slice]]:
    """Slices that cover the values in cache-sized pieces: some rows, and the rows of their scales."""
    height = format.block((len(values), values.shape[1]))[0]
    count = max(_CHUNK_ELEMENTS // max(height * values.shape[1], 1), 1)
    for first in range(0, -(-len(values) // height) if values.size else 0, count):
        yield slice(first * height, (first + count) * height), slice(first, first + count)


def _blocks(values: Array, format: Format, importance: Array | None) -> Iterator[tuple[slice, Array, Array | None]]:
    """Some rows of the scales, with their blocks as columns, and the importance of those. Padding repeats the edge."""
    height, width = format.block((len(values), values.shape[1]))
    dtype = np.float64 if values.dtype == np.float64 else np.float32

    def as_columns(matrix: Array) -> Array:
        tiled = matrix.reshape(-1, height, matrix.shape[1] // width, width).transpose(1, 3, 0, 2)
        return tiled.astype(dtype, order="C").reshape(height * width, -1)

    for rows, block_rows in _chunks(values, format):
        chunk = values[rows].astype(dtype, copy=False)
        padding = [(0, -len(chunk) % height), (0, -chunk.shape[1] % width)]
        is_ragged, weights = any(after for _, after in padding), None
        if is_ragged or importance is not None:
            weights = as_columns(
                np.pad(np.broadcast_to(1.0 if importance is None else importance, chunk.shape), padding)
            )
        yield block_rows, as_columns(np.pad(chunk, padding, "edge") if is_ragged else chunk), weights


def _divisors(scales: Array) -> Array:
    return np.asarray(scales + (scales == 0))


def _narrow(values: Array, element: Float, subject: str) -> Array:
    if values.dtype == element.numpy:
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(element.numpy)
    if not np.isfinite(narrow).all():
        raise _overflow(values, element, subject)
    return narrow


def _overflow(values: Array, element: Float, subject: str) -> FormatError:
    return FormatError(
        f"{subject} as large as {float(np.abs(values).max()):.3g}, but {element} ends at "
        f"{element.largest:.5g}. Scale the values down, or use a format with more range."
    )
