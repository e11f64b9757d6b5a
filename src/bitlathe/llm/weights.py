"""A model's packed weights: mapped from the disk cache, or quantised from the checkpoint and put there."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Final

import numpy as np

from bitlathe.checkpoints.tensors import Tensors
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.quantize import quantize_into
from bitlathe.formats.codec import Array, encode
from bitlathe.formats.format import F32
from bitlathe.ir.expr import Buffer, round_up
from bitlathe.progress import Progress
from bitlathe.runtime import cache
from bitlathe.runtime.memory import ALIGNMENT

_JOB_ELEMENTS: Final = 1 << 22  # Small enough that an interrupt does not wait for it.


def load_weights(
    tensors: Tensors, matrices: Mapping[Buffer, Decoder], vectors: Sequence[Buffer], threads: int, progress: Progress
) -> dict[Buffer, Array]:
    """An array for every plane and every vector, all of them views of one cache entry."""
    offsets, size = {}, 0
    for buffer in (*(plane for decoder in matrices.values() for plane in decoder.planes), *vectors):
        offsets[buffer] = size
        size += round_up(math.prod(buffer.extents) * buffer.dtype.nbytes, ALIGNMENT)

    def views(content: Array) -> dict[Buffer, Array]:
        return {b: np.ndarray(b.extents, b.dtype.numpy, content, offset) for b, offset in offsets.items()}

    def fill(content: Array) -> None:
        jobs = list(_jobs(tensors, matrices, vectors, views(content)))
        pool = ThreadPoolExecutor(threads)  # NumPy releases the interpreter's lock.
        try:
            for done, _ in enumerate(pool.map(lambda job: job(), jobs), start=1):
                progress("Quantising", done, len(jobs))
        finally:
            pool.shutdown(cancel_futures=True)

    packings = (f"{b.name} {decoder.packing.tile} {decoder.packing.bias}" for b, decoder in matrices.items())
    key = cache.cache_key("weights", tensors.identity(), *packings, *(vector.name for vector in vectors))
    progress("Loading weights", 0, 0)
    content = cache.load(key)
    return views(cache.save(key, size, fill) if content is None else content)


def _jobs(
    tensors: Tensors, matrices: Mapping[Buffer, Decoder], vectors: Sequence[Buffer], arrays: Mapping[Buffer, Array]
) -> Iterator[Callable[[], None]]:
    def copy_vector(vector: Buffer) -> None:
        arrays[vector][:] = encode(tensors.read(vector.name, slice(None)), F32, vector.name).codes

    def quantize_rows(matrix: Buffer, rows: slice) -> None:
        decoder = matrices[matrix]
        planes = tuple(arrays[plane][rows.start // decoder.packing.lanes :] for plane in decoder.planes)
        quantize_into(planes, tensors.read(matrix.name, rows), decoder.packing, matrix.name)

    yield from (partial(copy_vector, vector) for vector in vectors)
    for matrix, decoder in matrices.items():
        rows, columns = matrix.extents
        step = round_up(max(_JOB_ELEMENTS // columns, 1), decoder.packing.lanes)
        yield from (partial(quantize_rows, matrix, slice(at, min(at + step, rows))) for at in range(0, rows, step))
