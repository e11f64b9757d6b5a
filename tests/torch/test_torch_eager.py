"""Results follow eager PyTorch in the places where compilers are known to go wrong."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.torch_backend import assert_same, compiled, events, follows_eager  # noqa: F401

NAN, INF = math.nan, math.inf


def pairs(values, dtype):
    grid = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2)
    return grid[:, 0].clone(), grid[:, 1].clone()


def test_mutated_inputs():
    def function(x, y):
        before = x * 2
        x[1:, ::2] += y
        x.t()[3].fill_(7)
        return before, x + 1, x

    y, x = torch.randn(3), torch.randn(4, 5)
    results = compiled(function)(ours := x.clone(), y)
    assert_same((results, ours), (function(x, y), x))
    assert results[2] is ours


def test_overlapping_inputs():
    def function(a, b):
        a.add_(b.flip(0))
        return a * b

    ours = (base := torch.randn(12)).clone()
    assert_same((compiled(function, fallback=True)(ours[:8], ours[4:]), ours), (function(base[:8], base[4:]), base))
    follows_eager(lambda a, b: a - b, base[:8], base[4:])


def test_which_outputs_share_storage():
    def function(x):
        y = x + 1
        return y, y.t(), y[1, 2:], y.clone(), x + 1, x[1], x.clone(), x.float(), y.expand(2, 3, 4), y.detach(), x * 1

    def sharing(results):
        addresses = [tensor.untyped_storage().data_ptr() for tensor in (x, *results)]
        return [addresses.index(address) for address in addresses], [tensor.storage_offset() for tensor in results]

    x = torch.randn(3, 4)
    results, expected = compiled(function)(x), function(x)
    assert_same(results, expected)
    assert sharing(results) == sharing(expected)


def test_results_of_one_call_outlive_the_next():
    layer = torch.nn.Linear(4, 4).requires_grad_(False)
    function = compiled(lambda x: (x + 1, layer.weight * 2, torch.ones(3)))
    with torch.no_grad():
        first = function(torch.zeros(4))
        first[1].zero_(), first[2].zero_()
        assert_same(function(torch.ones(4)), (torch.full((4,), 2.0), layer.weight * 2, torch.ones(3)))
    assert_same(first[0], torch.ones(4))


def test_strides_and_offsets():
    def function(a, b, c, image):
        return a * 2, a + b, b * c, c.clone(), image.relu(), image.contiguous(), F.max_pool2d(image, 2)

    base, image = torch.randn(40, 30), torch.randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last)
    run = compiled(function)
    for offset in (1, 3):  # No guard covers an offset.
        inputs = base[offset : offset + 9, 5:16].t(), base[2:35:3, offset::3][:, :9], base[offset, :9].expand(11, 9)
        assert_same(run(*inputs, image), function(*inputs, image))


def test_an_input_that_is_not_aligned_to_its_elements():
    x = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1).copy_(torch.arange(10.0))
    follows_eager(lambda y: y * 3, x)


def test_empty_and_zero_dimensional_tensors():
    def function(empty, scalar, x):
        sums = empty.sum(0), empty.sum(1), empty.mean(), empty.prod(), empty.any(), empty.all(), empty.t() @ empty
        ranks = scalar.sum(0), scalar.argmax(), scalar.softmax(-1), scalar.unsqueeze(0) * x, scalar.max(0).indices
        return (
            *sums,
            *ranks,
            empty + 1,
            empty @ x.t(),
            torch.cat([empty, x, empty]),
            x[2:1] * 2,
            F.pad(empty, (0, 0, 1, 1)),
        )

    follows_eager(function, torch.empty(0, 3), torch.tensor(2.5), torch.randn(2, 3))


def test_nan_and_infinity_in_max_argmax_and_softmax():
    def function(x):
        extremes = x.amax(1), x.amin(0), *x.max(1), *x.min(0), x.argmax(), x.argmin(1), x.max()
        clipped = torch.maximum(x, x[0]), torch.minimum(x[1], x), x.relu(), x.clamp(-1, 1), x.clamp(min=NAN)
        return *extremes, *clipped, x.softmax(1), x.log_softmax(1), *F.max_pool2d(x[None], 3, 2, 1, return_indices=True)

    x = torch.randn(7, 37).round()
    x[0, 33], x[1, [3, 4, 20]], x[2, [5, 9]], x[3], x[4, :30] = NAN, NAN, INF, -INF, -INF
    follows_eager(function, x, tolerance=1e-6)


@pytest.mark.parametrize("rank", [3, 4], ids=["from its parts", "fused"])
def test_fully_masked_attention_rows(rank):
    q, k, v = (torch.randn(1, 2, 9, 16)[(0,) * (4 - rank)] for _ in range(3))
    mask = torch.rand(9, 9) < 0.6
    mask[[2, 8]] = False
    result = compiled(F.scaled_dot_product_attention)(q, k, v, mask)
    assert_same(result, F.scaled_dot_product_attention(q, k, v, mask), 1e-5)
    assert not result[..., [2, 8], :].any()


def test_a_softmax_of_nothing_but_masked_scores_is_nan():
    def function(q, k, v, mask):
        return (q @ k.mT).masked_fill(~mask, -INF).softmax(-1) @ v

    mask = torch.rand(9, 9) < 0.6
    mask[2] = False
    follows_eager(function, *torch.randn(3, 1, 2, 9, 16).unbind(), mask, tolerance=1e-5)


def divisions(a, b):
    return a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc"), a / b, a // -3, a % -3


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_signs_in_integer_division(dtype):
    a, b = pairs([-127, -7, -6, -1, 0, 1, 3, 7, torch.iinfo(dtype).max], dtype)
    follows_eager(divisions, a[b != 0], b[b != 0])


def test_the_least_integer_divided_by_minus_one_does_not_trap():
    least = torch.full((3,), -(2**63))
    assert_same(compiled(lambda a, b: (a // b, a % b))(least, -torch.ones_like(least)), (least, least * 0))


def test_signs_in_float_division():
    follows_eager(divisions, *pairs([-INF, -7.5, -6, -1, -0.0, 0.0, 0.1, 1, 3, 1e9, INF, NAN], torch.float32))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_integers_wrap(dtype):
    def function(a, b):
        return (
            (a + b) // 2,
            a * b > b,
            a + 1 < a,
            a * 4 // 2,
            (a - b).float(),
            -a,
            a.abs(),
            a + 300,
            a**3,
            a.sum(),
            a < 300,
        )

    limits = torch.iinfo(dtype)
    follows_eager(function, *pairs([limits.min, limits.min + 1, 0, 3, limits.max // 2 + 1, limits.max], dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_wide_shifts(dtype):
    a, b = (x.to(dtype) for x in pairs([-100, -1, 0, 1, 7, 8, 31, 32, 63, 64, 100], torch.int64))
    follows_eager(lambda a, b: (a << b, a >> b, a << 7, a >> 70), a, b)


def test_unused_lanes_take_no_part_in_a_reduction():
    def function(x):
        return (
            (-x).amax(1),
            x.amin(1),
            x.prod(1),
            (1 / x).sum(1),
            x.log().sum(),
            (x > 0).all(1),
            (x == 0).any(),
            x.argmin(1),
        )

    run = compiled(function, dynamic=True)
    for width in (5, 37):
        assert_same(run(x := torch.rand(3, width) + 0.5), function(x), 1e-5)


def test_type_promotion():
    def function(u, i, h, b, double):
        mixed = u + i, u * 0.5, i / i, h + double, h * i, b + b, b + 1, b * h, u + double, torch.where(b, u, h)
        reduced = b.sum(), u.sum(), u.cumsum(0), i.prod(), h.sum(dtype=torch.float32)
        return *mixed, *reduced, u > i, i == 0.5, (i.int() + 2**24 + 1) == 2.0**24, torch.cat([u, i]), h == 0.1

    u, i = torch.tensor([0, 5, 200, 255], dtype=torch.uint8), torch.tensor([-128, -1, 0, 77], dtype=torch.int8)
    follows_eager(function, u, i, torch.tensor([0.1, -2, 3e4, 7]).half(), u > 5, torch.tensor(0.3, dtype=torch.float64))


def test_explicit_casts_are_not_optimised_away():
    def function(x, n):
        floats = x.half().float(), x.bfloat16().double(), x.int().float(), x.bool().float(), x.long().to(torch.int8)
        return (
            *floats,
            (x * 0 + x % 300 - 100).to(torch.uint8),
            n.float().long(),
            n.int().long(),
            n.bool(),
            n.bfloat16(),
        )

    x = torch.cat([torch.randn(30) * 1000, torch.tensor([65519.0, 65520, 2049, 2051, -0.5, 1e-8, 0])])
    follows_eager(function, x, torch.tensor([2**24 + 1, 2**32, -(2**40) - 1, 256, 0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_intermediates_are_rounded(dtype):
    def function(a, b):
        scalars = a + 0.1234, a * 0.1234, a / 0.1234, 0.1234 - a, a**3, a * b.float()[0]
        return (
            (a + b) - b,
            a * b + a,
            (a * 3e4) / 3e4,
            (a / b).floor(),
            torch.div(a, b, rounding_mode="trunc"),
            *scalars,
        )

    follows_eager(function, (torch.randn(512) * 3).to(dtype), (torch.randn(512) * 20).to(dtype))


def test_roots_at_zero_and_infinity():
    x = torch.tensor([-INF, -0.0, 0, 4, INF])
    follows_eager(lambda x, h: (x**0.5, x**-0.5, h**0.5, h**-0.5), x, x.half())


def test_subnormals_are_kept():
    def function(x, h):
        return x * 0.5, x + x, x / 3, x.sqrt(), x > 0, x.amax(), x.bfloat16().float(), h.float(), h * 0.5, x * 1e30

    x = torch.tensor([1e-45, 3e-42, 1e-39, 1.2e-38, -1e-40])
    follows_eager(function, x, torch.tensor([6e-8, 3e-6, 6e-5]).half())
    powers = compiled(lambda x: (x.exp(), x.exp().log(), (x.exp()[None] @ torch.eye(2))))(
        x := torch.tensor([-90.0, -95])
    )
    torch.testing.assert_close(powers, (x.exp(), x, x.exp()[None]), rtol=1e-3, atol=0)


def test_variance_around_a_large_mean():
    def function(x):
        return (
            x.var(1),
            x.std(),
            F.layer_norm(x, (1000,)),
            F.group_norm(x[None], 2),
            F.batch_norm(x.t(), None, None, training=True),
        )

    x = torch.randn(4, 1000) + 1e4
    for result, eager, exact in zip(compiled(function)(x), function(x), function(x.double()), strict=True):
        assert (result - exact).abs().max() <= max(2 * (eager - exact).abs().max(), 2e-3 if exact.ndim > 1 else 1e-6)


def test_a_long_sum_keeps_its_digits():
    x = torch.full((1, 8), 0.1).expand(1 << 20, 8)
    assert_same(compiled(lambda x: (x.sum(0), x.mean()))(x), (x[0] * 2**20, x[0, 0]), 1e-6)


def test_more_than_2_to_the_31_elements():
    """Only the pages that are touched take memory."""
    big, far = torch.empty(2**31 + 2**20, dtype=torch.int8), torch.tensor([5, 2**31 + 7, -1])
    big[:: 2**20], big[-40:], big[far] = 1, 2, torch.tensor([3, 4, 5], dtype=torch.int8)
    follows_eager(lambda x, i: (x[i], x[-40:] + 1, x.view(-1, 2**20)[:, 0].sum(), x[:: 2**30] * 2), big, far)
    rows = torch.zeros(2**11 + 1, 1, dtype=torch.int8)
    rows[-1] = 1
    assert compiled(lambda x: x.expand(-1, 2**20).sum(dtype=torch.int32))(rows) == 2**20


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, i: F.embedding(i, x), 4, [5, -1, 2**40]),
        (lambda x, i: x[:, i] + 1, -3, [3, -4, -(2**63)]),
        (lambda x, i: x.gather(0, i[None])[:, :1], 4, [5, -1]),  # The wrong one is not even used.
        (lambda x, i: F.nll_loss(x[:2], i), -100, [3, -1]),
        (lambda x, i: 7 // i + i % 2, -1, [0]),
    ],
    ids=["embedding", "index", "gather", "loss", "division"],
)
def test_a_wrong_index_or_divisor_raises_what_eager_does(function, good, bad, events):  # noqa: F811
    x, run = torch.randn(5, 3), compiled(function)
    for value in bad:
        with pytest.raises((IndexError, RuntimeError)) as eager:
            function(x, torch.tensor([1, value]))
        with pytest.raises(eager.type) as ours:
            run(x, torch.tensor([1, value]))
        assert str(ours.value) == str(eager.value)
        events.remove("replay")
    assert_same(run(x, torch.tensor([1, good])), function(x, torch.tensor([1, good])), 1e-6)
