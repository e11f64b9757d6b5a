"""Arrays of the host's, with a GPU as the target, and what a device remembers."""

import numpy as np
import pytest

import bitlathe as bl
from bitlathe import lang
from bitlathe.backends.gpu.program import device_of
from bitlathe.runtime import device as devices
from bitlathe.targets.host import find_target
from tests.support.arrays import normal
from tests.support.gpus import NEWEST


@lang.kernel
def add_places(y):
    for i in lang.parallel(y.shape[0]):
        for j in range(1, y.shape[1]):
            y[i, j] += 10 * i + j


@pytest.mark.parametrize(
    "view",
    [lambda a: a, lambda a: a.T, lambda a: a[:, ::2], lambda a: a[::-1, 4:0:-1]],
    ids=["row-major", "transposed", "with gaps", "reversed"],
)
def test_a_kernel_updates_a_view_and_nothing_around_it(view):
    actual, expected = (np.arange(24, dtype=np.float32).reshape(4, 6) for _ in range(2))
    i, j = np.indices(view(expected).shape)
    view(expected)[:, 1:] += (10 * i + j)[:, 1:]
    add_places(view(actual), target=NEWEST)
    np.testing.assert_array_equal(actual, expected)


def test_a_result_is_not_copied_to_the_gpu(monkeypatch):
    x, device, copied = normal(3, 5), device_of(find_target(NEWEST)), []
    write = device.write
    monkeypatch.setattr(device, "write", lambda *arguments: copied.append(arguments[2]) or write(*arguments))
    np.testing.assert_allclose(bl.einsum("ij->i", x, target=NEWEST), x.sum(1), atol=1e-5)
    assert copied == [x.nbytes]


def test_a_device_forgets_old_kernels_and_can_run_them_again(monkeypatch):
    monkeypatch.setattr(devices, "_REMEMBERED", 2)
    monkeypatch.setattr(device_of(find_target(NEWEST)), "_functions", remembered := {})
    for n in (11, 12, 13, 11):
        np.testing.assert_array_equal(bl.einsum("ij->ji", x := normal(2, n), target=NEWEST), x.T)
    assert len(remembered) == 2
