"""Random index expressions."""

from hypothesis import strategies as st

from bitlathe.ir.builder import loop_variable
from bitlathe.ir.expr import Op, Var, binary, iota, lift, select

SMALL, FREE = loop_variable("small", 4), Var("free")
constants = st.sampled_from([1, 2, 3, 4, 6, 8, 16, 32])
indices = st.recursive(
    st.sampled_from([SMALL, FREE, iota(4), FREE * 4 + iota(4), FREE * 4 + SMALL]) | st.integers(-9, 9).map(lift),
    lambda inner: st.one_of(
        st.builds(binary, st.sampled_from([Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX]), inner, inner),
        st.builds(binary, st.sampled_from([Op.MUL, Op.FLOOR_DIV, Op.MOD]), inner, constants),
        st.builds(lambda x, d, w: x // d * (d * w) + x % d * w, inner, constants, constants),
        st.builds(lambda op, a, b: select(binary(op, a, b), a + 1, b), st.sampled_from([Op.LT, Op.LE]), inner, inner),
    ),
    max_leaves=6,
)
