"""Softmax and the normalisations."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from bitlathe.graph.ops.arrays import Point, reduce_axes, without
from bitlathe.ir import functions as f
from bitlathe.ir.expr import Buffer, Expr, Index, Op, lift, select, sqrt
from bitlathe.torch.operators.reductions import average, count, total
from bitlathe.torch.operators.scalars import single, widened
from bitlathe.torch.operators.table import Site, aten, axes_of, rule
from bitlathe.torch.values import Unsupported


def _sums(site: Site, axes: Collection[int], term: Callable[..., Expr]) -> Callable[[Point], Expr]:
    """The sum along `axes` through each point."""
    sums = reduce_axes(site.g, "sums", Op.ADD, site.shape, axes, term)
    return lambda point: sums[without(point, axes)]


def _row_maxima(site: Site, x: Buffer, axes: Collection[int]) -> Callable[[Point], Expr]:
    if not x.dtype.is_float:
        raise Unsupported("softmax is implemented for floats")
    maxima = reduce_axes(site.g, "maxima", Op.NAN_MAX, x.shape, axes, lambda *i: single(widened(x[i])))
    return lambda point: maxima[without(point, axes)]


def _softmax_terms(site: Site, x: Buffer, dim: int) -> tuple[Callable[[Point], Expr], Callable[[Point], Expr]]:
    row_max = _row_maxima(site, x, axes := axes_of(dim, x))
    weights = site.g.compute("weights", x.shape, lambda *i: f.exp(widened(x[i]) - row_max(i)))
    denominator = _sums(site, axes, lambda *i: weights[i])
    return row_max, lambda point: weights[point] / denominator(point)


@rule(aten._softmax.default)
def _softmax(site: Site, x: Buffer, dim: int, _: bool) -> Buffer:
    probability = _softmax_terms(site, x, dim)[1]
    return site.compute(lambda *i: probability(i))


@rule(aten._safe_softmax.default)
def _safe_softmax(site: Site, x: Buffer, dim: int, _: Any) -> Buffer:
    """Softmax, but a row that is all minus infinity gives zeros."""
    row_max, probability = _softmax_terms(site, site.promoted(x), dim)
    return site.compute(lambda *i: select(row_max(i).equals(-math.inf), 0, probability(i)))


@rule(aten._log_softmax.default)
def _log_softmax(site: Site, x: Buffer, dim: int, _: bool) -> Buffer:
    row_max = _row_maxima(site, x, axes := axes_of(dim, x))
    sums = reduce_axes(site.g, "sums", Op.ADD, x.shape, axes, lambda *i: f.exp(widened(x[i]) - row_max(i)))
    logs = site.g.compute("logs", sums.shape, lambda *i: f.log(sums[i]))
    return site.compute(lambda *i: widened(x[i]) - row_max(i) - logs[without(i, axes)])


@rule(aten._softmax_backward_data.default)
def _softmax_backward(site: Site, gradient: Buffer, y: Buffer, dim: int, _: Any) -> Buffer:
    mean = _sums(site, axes_of(dim, y), lambda *i: widened(gradient[i]) * widened(y[i]))
    return site.compute(lambda *i: widened(y[i]) * (widened(gradient[i]) - mean(i)))


@rule(aten._log_softmax_backward_data.default)
def _log_softmax_backward(site: Site, gradient: Buffer, y: Buffer, dim: int, _: Any) -> Buffer:
    whole = _sums(site, axes_of(dim, y), lambda *i: widened(gradient[i]))
    return site.compute(lambda *i: widened(gradient[i]) - f.exp(single(widened(y[i]))) * whole(i))


def _check_normalisable(x: Buffer) -> None:
    if not x.dtype.is_float or lift(0) in x.shape:
        raise Unsupported("a norm is implemented for floats, and not of an empty tensor")


def _moments(site: Site, x: Buffer, axes: Collection[int], epsilon: float) -> tuple[Buffer, Buffer, Buffer]:
    """The means, the variances, and the inverse deviations. In two passes, so that a large mean cancels first."""
    _check_normalisable(x)
    means = average(site, x.shape, axes, lambda *i: widened(x[i]))

    def square(*point: Expr) -> Expr:
        deviation = widened(x[point]) - means[without(point, axes)]
        return deviation * deviation

    variances = average(site, x.shape, axes, square)
    return means, variances, site.g.compute("inverse", means.shape, lambda *i: 1 / sqrt(variances[i] + epsilon))


def _affine(value: Expr, gain: Buffer | None, bias: Buffer | None, point: Point) -> Expr:
    value = value * widened(gain[point]).cast(value.dtype) if gain else value
    return value + widened(bias[point]).cast(value.dtype) if bias else value


@rule(aten.native_layer_norm.default)
def _layer_norm(
    site: Site, x: Buffer, row: Sequence[Index], gain: Buffer | None, bias: Buffer | None, epsilon: float
) -> tuple[Buffer, ...]:
    first = len(x.shape) - len(row)
    means, _, inverses = _moments(site, x, range(first, len(x.shape)), epsilon)
    y = site.compute(
        lambda *i: _affine((widened(x[i]) - means[i[:first]]) * inverses[i[:first]], gain, bias, i[first:])
    )
    return y, means, inverses


@rule(aten.native_group_norm.default)
def _group_norm(
    site: Site,
    x: Buffer,
    gain: Buffer | None,
    bias: Buffer | None,
    batch: Index,
    channels: Index,
    pixels: Index,
    groups: int,
    epsilon: float,
) -> tuple[Buffer, ...]:
    """Each channel is summed first, which runs in whole vectors whichever axis is innermost."""
    _check_normalisable(x)
    size = x.shape[1] // groups

    def by_group(term: Callable[..., Expr]) -> Buffer:
        means = average(site, x.shape, range(2, len(x.shape)), term)
        return average(
            site, (x.shape[0], lift(groups), size), [2], lambda item, group, at: means[item, group * size + at]
        )

    def by_channel(name: str, value: Callable[[Expr, Expr], Expr]) -> Buffer:
        return site.g.compute(name, x.shape[:2], lambda item, channel: value(item, channel // size))

    def deviation(*point: Expr) -> Expr:
        return widened(x[point]) - centres[point[:2]]

    means = by_group(lambda *i: widened(x[i]))
    # Adding 0 keeps these from being inlined as views, which would divide a channel's index for each element.
    centres = by_channel("centres", lambda *group: means[group] + 0)
    variances = by_group(lambda *i: deviation(*i) * deviation(*i))
    inverses = site.g.compute("inverse", means.shape, lambda *i: 1 / sqrt(variances[i] + epsilon))
    scales = by_channel("scales", lambda *group: inverses[group] + 0)

    def element(*point: Expr) -> Expr:
        return _affine(deviation(*point) * scales[point[:2]], gain, bias, point[1:2])

    return site.compute(element), means, inverses


@rule(aten.native_group_norm_backward.default)
def _group_norm_gradients(
    site: Site, slopes: Buffer, x: Buffer, means: Buffer, inverses: Buffer, gain: Buffer | None, *sizes: Any
) -> tuple[Buffer, ...]:
    """The gradients of x, the gain and the bias, all from two sums for each channel."""
    _check_normalisable(x)
    g, planes, pixels, size = site.g, x.shape[:2], range(2, len(x.shape)), x.shape[1] // sizes[3]
    centres, scales = (
        g.compute("moments", planes, lambda b, c, own=own: widened(own[b, c // size]) + 0) for own in (means, inverses)
    )

    def normed(*point: Expr) -> Expr:
        return (widened(x[point]) - centres[point[:2]]) * scales[point[:2]]

    def group_means(sums: Buffer) -> Buffer:
        def term(item: Expr, group: Expr, at: Expr) -> Expr:
            return _affine(sums[item, group * size + at], gain, None, (group * size + at,))

        own, area = average(site, (*means.shape, size), [2], term), count(x.shape, pixels).cast(sums.dtype)
        return g.compute("means", planes, lambda b, c: own[b, c // size] / area)

    def element(*point: Expr) -> Expr:
        slope = _affine(widened(slopes[point]), gain, None, point[1:2])
        return (slope - mean[point[:2]] - normed(*point) * along[point[:2]]) * scales[point[:2]]

    plain = total(site, x.shape, pixels, lambda *i: widened(slopes[i]))
    weighted = total(site, x.shape, pixels, lambda *i: widened(slopes[i]) * normed(*i) + 0)
    mean, along = group_means(plain), group_means(weighted)
    return g.compute(site.name, x.shape, element), *(
        total(site, planes, [0], lambda *i, own=own: own[i]) for own in (weighted, plain)
    )


@rule(aten._native_batch_norm_legit_no_training.default)
def _frozen_batch_norm(
    site: Site,
    x: Buffer,
    gain: Buffer | None,
    bias: Buffer | None,
    means: Buffer,
    variances: Buffer,
    momentum: float,
    epsilon: float,
) -> tuple[Buffer | None, ...]:
    """Batch norm in inference, as a scale and a shift that depend on the parameters alone."""

    def shift(channel: Expr) -> Expr:
        return _affine(-widened(means[channel]) * scales[channel], None, bias, (channel,))

    def scale(channel: Expr) -> Expr:
        return _affine(1 / sqrt(widened(variances[channel]) + epsilon), gain, None, (channel,))

    scales = site.g.compute("scales", means.shape, scale)
    shifts = site.g.compute("shifts", means.shape, shift)
    return site.compute(lambda *i: widened(x[i]) * scales[i[1]] + shifts[i[1]]), None, None


@rule(aten._native_batch_norm_legit_functional.default)
def _batch_norm(
    site: Site,
    x: Buffer,
    gain: Buffer | None,
    bias: Buffer | None,
    running_means: Buffer | None,
    running_variances: Buffer | None,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Buffer, ...]:
    if not is_training:
        raise Unsupported("outside training, a batch norm is implemented only in its frozen form")
    axes = [0, *range(2, len(x.shape))]
    means, variances, inverses = _moments(site, x, axes, epsilon)
    y = site.compute(lambda *i: _affine((widened(x[i]) - means[i[1]]) * inverses[i[1]], gain, bias, i[1:2]))
    if running_means is None or running_variances is None:
        return y, means, inverses

    def moved(old: Buffer, new: Callable[[Expr], Expr]) -> Buffer:
        return site.g.compute("running", old.shape, lambda c: momentum * new(c) + (1 - momentum) * widened(old[c]))

    n = count(x.shape, axes).cast(means.dtype)
    unbiased = moved(running_variances, lambda c: variances[c] * n / (n - 1))
    return y, means, inverses, moved(running_means, lambda c: means[c]), unbiased


@rule(aten._native_batch_norm_legit.no_stats)
def _batch_norm_alone(site: Site, x: Buffer, gain: Buffer | None, bias: Buffer | None, *rest: Any) -> Sequence[Buffer]:
    return _batch_norm(site, x, gain, bias, None, None, *rest)
