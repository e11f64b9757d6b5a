"""Nests for the solver's tests: named ones, and random ones with random schedules."""

from dataclasses import replace

from hypothesis import strategies as st

from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.tiling import Cut
from bitlathe.frontends.expressions.notation import parse
from bitlathe.frontends.expressions.statements import Statements
from bitlathe.targets.target import Level, Target

MATMUL = "C[i,j] += A[i,k] * B[k,j]"
SKEW = "X[i+j,j-k] += Y[i,j-k] * Z[j,j-k]"
WORD = 8  # Bits in the elements of a nest whose figures are in words.


def convolution(stride):
    return f"O[b,k,x,y] += I[b,c,{stride}*x+r,{stride}*y+s] * F[k,c,r,s]"


def nest_of(text, sizes=4096, bits=None):
    """`sizes` is one for all loops, a dict, or a tuple in the order in which the loops first appear."""
    (statement,) = parse(text)
    if not isinstance(sizes, dict):
        sizes = dict(zip(statement.loops, [sizes] * 12 if isinstance(sizes, int) else sizes, strict=False))
    nest = Statements.parse(text, sizes, {}).nest(statement)
    widths = bits or [WORD] * len(nest.accesses)
    return replace(nest, accesses=tuple(replace(a, bits=w) for a, w in zip(nest.accesses, widths, strict=True)))


def scratchpad(nbytes):
    return Target("scratchpad", [Level("scratchpad", nbytes, 1), Level("memory", None, 1)])


@st.composite
def nests(draw, projective=False, longest=9):
    count = draw(st.integers(2, 4))
    plain = st.integers(0, count - 1).map(lambda loop: tuple(int(i == loop) for i in range(count)))
    row = plain if projective else st.one_of(plain, plain, st.tuples(*[st.sampled_from([0, 0, 1, 1, -1, 2])] * count))
    accesses = [
        Access(f"A{j}", tuple(draw(st.lists(row, min_size=1, max_size=3))), draw(st.sampled_from([4, 8, 32])), j == 0)
        for j in range(draw(st.integers(2, 4)))
    ]
    if not projective and draw(st.booleans()):  # A second reference to an input.
        rows = tuple(draw(row) for _ in accesses[1].subscripts)
        accesses.append(replace(accesses[1], subscripts=rows, offsets=tuple(draw(st.integers(0, 2)) for _ in rows)))
    extents = tuple(draw(st.integers(1, longest)) for _ in range(count))
    return Nest(tuple("ijkl"[:count]), extents, tuple(accesses))


@st.composite
def boxes(draw, nest):
    """Sides, and an order of the tile loops."""
    sides = tuple(draw(st.integers(1, extent)) for extent in nest.extents)
    return sides, tuple(draw(st.permutations(range(len(sides)))))


@st.composite
def schedules(draw, nest):
    """Up to three levels of tiles, each in its own order."""
    levels = [draw(boxes(nest)) for _ in range(draw(st.integers(1, 3)))]
    return [Cut((loop,), sides[loop]) for sides, order in levels for loop in order]


MLP = "H[t,f] += X[t,d] * U[f,d]; G[t,f] = gelu(H[t,f]); Y[t,e] += G[t,f] * V[e,f]"
ATTENTION = (
    "S[i,j] += Q[i,d] * K[j,d]; M[i] max= S[i,j]; P[i,j] = exp(S[i,j] - M[i]); L[i] += P[i,j];"
    "A[i,e] += P[i,j] * V[j,e]; O[i,e] = A[i,e] / L[i]"
)
