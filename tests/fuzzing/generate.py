"""From a seed to a case."""

from bitlathe.graph.ops import nn
from bitlathe.ir.types import bf16, f16, f32
from tests.fuzzing.case import Case
from tests.fuzzing.gradients import differentiate
from tests.fuzzing.layers import LAYERS, attention, convolution, einsum, experts, linear, matmul
from tests.fuzzing.ordered import ORDERED
from tests.fuzzing.paged import paged_attention
from tests.fuzzing.steps import (
    ELEMENTWISE,
    REDUCTIONS,
    TYPES,
    UPDATES,
    VIEWS,
    Unfit,
    need,
    norm,
    pad,
    pairwise,
    pool,
    rescale,
    softmax,
    unary,
)

_MOST_ELEMENTS = 100_000
_PLAIN_SHAPES = (
    (2100,),
    (70_000,),
    (130, 130),
    (9, 5000),
    (2100, 40),
    (5, 2100),
    (520, 9),
    (17, 33, 40),
    (5, 9, 17, 17),
    (),
)
_LIGHT = (*ELEMENTWISE, *ELEMENTWISE, *VIEWS, *UPDATES, *REDUCTIONS, *ORDERED)
_WITHOUT_GRADIENTS = (*UPDATES, *ORDERED, experts, paged_attention)
_CHAINS = (  # The layers of one, and the most that each axis of its input may have.
    ((linear, matmul), (520, 40)),
    ((linear, matmul, einsum, convolution), (130, 8, 17)),
    ((convolution,), (33, 9, 17)),
    ((convolution,), (17, 17, 7, 7)),
    ((convolution, matmul, attention), (9, 4, 9, 17)),
)
_BETWEEN = (unary, unary, pairwise, pairwise, rescale, rescale, pad, pad, norm, softmax, pool, *_LIGHT[::3])


def _around_one_step(c):
    """The one that matters most, with a few others before and after it."""
    random = c.random
    if c.chance(0.55):
        (main, limits), types = random.choice(LAYERS), (f32, f32, f32, f32, f16, bf16)
        before = random.choices((*ELEMENTWISE, *_LIGHT), k=random.choice([0, 0, 1, 1, 2]))
    else:
        main, limits, types = random.choice(VIEWS + REDUCTIONS + ORDERED), random.choice(_PLAIN_SHAPES), TYPES
        before = random.choices(_LIGHT, k=random.randint(0, 2))
    after = [random.choice(LAYERS)[0] if c.chance(0.12) else random.choice(_LIGHT) for _ in range(random.randint(0, 3))]
    return (*before, main, *after), limits, types


def _chain(c):
    """Layers in a row, as in a network. Only these share blocks of rows, layouts and halos."""
    (layers, limits), steps = c.random.choice(_CHAINS), []
    for _ in range(c.random.choice([2, 2, 3])):
        steps += c.random.choice(layers), *c.random.choices(_BETWEEN, k=c.random.choice([0, 1, 1, 2]))
    return steps, limits, (f32,)


def generate(seed):
    c = Case(seed)
    steps, limits, types = _chain(c) if seed % 5 == 4 else _around_one_step(c)
    x = c.input(
        [c.extent(most // (3 if c.on_gpu and most > 64 else 1)) for most in limits], c.random.choice(types), False
    )
    c.values.append(x)
    for step in steps:
        y = _attempt(c, step, x)
        x = _branched(c, step, x, y) if c.chance(0.12) else y
    if x not in c.graph.temporaries:
        x = nn.elementwise(c.graph, "copy", lambda value: value, x)
    if c.is_derived:
        differentiate(c, x)
    for value in dict.fromkeys([x, *c.results, *(value for value in c.values if c.chance(0.1))]):
        if value in c.graph.temporaries:
            c.graph.output(value)
    used = {buffer for operation in c.graph.operations for buffer in (*operation.reads, *operation.writes)}
    c.inputs = {buffer: how for buffer, how in c.inputs.items() if buffer in used}
    return c


def _branched(c, step, x, y):
    """Something else reads x, and the two meet again if they can."""
    z = _attempt(c, c.random.choice([step, *_LIGHT]), x)
    if z.shape != y.shape:
        c.results.append(z)
        return y
    return nn.elementwise(c.graph, "met", lambda a, b: a.cast(f32) - 2 * b.cast(f32), y, z)


def _attempt(c, step, x):
    """A step that does not fit, or makes too large an array, is taken back."""
    operations = c.graph.operations
    count = len(operations)
    try:
        need(not (c.is_derived and step in _WITHOUT_GRADIENTS))
        y = step(c, x)
        made = (buffer for operation in operations[count:] for buffer in operation.writes)
        need(all(c.most(*buffer.shape) <= _MOST_ELEMENTS // (12 if c.on_gpu else 1) for buffer in made))
    except Unfit:
        for operation in operations[count:]:
            c.graph.temporaries -= {*operation.writes}
            c.meanings.pop(id(operation), None)
        del operations[count:]
        return x
    c.steps.append(step.__name__)
    c.values.append(y)
    return y
