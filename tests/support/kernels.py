"""Running a kernel or a graph, compiled or in the interpreter."""

import numpy as np

from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.cpu.program import CpuProgram
from bitlathe.backends.cpu.table import Launch
from bitlathe.ir.expr import Buffer
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.interpret import interpret
from bitlathe.ir.verify import verify
from bitlathe.runtime.loader import load_kernel
from bitlathe.runtime.sizes import evaluate, sizes_of
from bitlathe.targets.host import find_target
from tests.support.arrays import guarded


def run_native(kernel, arrays, target=None, threads=2):
    """The arrays after the compiled kernel has run on copies of them."""
    copies = {buffer: guarded(array) for buffer, array in arrays.items() if isinstance(buffer, Buffer)}
    digest = fingerprint((kernel.parameters, kernel.body)).digest
    native = load_kernel(digest, lambda: kernel, find_target(target))
    CpuProgram([[Launch(native, kernel.parameters)]], [])(copies, threads)
    return copies


def run_graph(graph, inputs, target=None, threads=2):
    """The array of each output. Those of a CPU's call end at unreadable pages."""
    sizes, outputs = sizes_of(inputs, {}), {op.output for op in graph.operations} - graph.temporaries - inputs.keys()
    arrays = {y: np.ones([evaluate(extent, sizes) for extent in y.shape], y.dtype.numpy) for y in outputs} | inputs
    arrays = {buffer: values if buffer.strides else guarded(values) for buffer, values in arrays.items()}
    compile_graph(graph, "test", find_target(target)).program(arrays, threads)
    return arrays


def run_interpreted(kernel, arrays):
    copies = {key: np.copy(value) if isinstance(key, Buffer) else value for key, value in arrays.items()}
    interpret(verify(kernel), copies)
    return copies
