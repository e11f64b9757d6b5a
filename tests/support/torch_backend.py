"""What the tests of the torch.compile back end share."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from bitlathe.backends.compiled import Compiled
from bitlathe.torch import native


@pytest.fixture(autouse=True)
def events(monkeypatch):
    """What the back end does, in order: "compile", "prepare", "call", or "replay" if PyTorch reruns a subgraph."""
    seen = []

    def recording(name, function):
        return lambda *args, **kwargs: (seen.append(name), function(*args, **kwargs))[1]

    replayer = native.in_pytorch
    monkeypatch.setattr(native, "compile_graph", recording("compile", native.compile_graph))
    monkeypatch.setattr(native, "in_pytorch", lambda *args: recording("replay", replayer(*args)))
    monkeypatch.setattr(Compiled, "prepare", recording("prepare", Compiled.prepare))
    run = native._NativeSubgraph.run

    def recorded_run(*arguments):
        results = run(*arguments)  # Any preparing comes first.
        seen.append("call")
        return results

    monkeypatch.setattr(native._NativeSubgraph, "run", recorded_run)
    torch._dynamo.reset()
    torch.manual_seed(0)
    yield seen
    assert "replay" not in seen, "PyTorch did the work, so nothing was tested"


def compiled(function, dynamic=False, **options):
    """Unless an option says otherwise, all of it must run natively."""
    options = {"fallback": False} | options
    return torch.compile(function, backend="bitlathe", fullgraph=True, dynamic=dynamic, options=options)


def assert_same(results, expected, tolerance=0.0):
    """In type, shape, strides and values. If they must be equal, then in the signs of their zeros too."""
    for position, (result, wanted) in enumerate(zip(tree_leaves(results), tree_leaves(expected), strict=True)):
        limits = {"rtol": tolerance, "atol": tolerance}
        torch.testing.assert_close(result, wanted, equal_nan=True, msg=lambda m, at=position: f"{at}: {m}", **limits)
        assert strides_of(result) == strides_of(wanted), position
        if wanted.is_floating_point() and not tolerance:
            assert torch.equal(result.signbit()[wanted == 0], wanted.signbit()[wanted == 0]), position


def follows_eager(function, *inputs, tolerance=0.0, **options):
    assert_same(compiled(function, **options)(*inputs), function(*inputs), tolerance)


def strides_of(x):
    """Those that are ever used."""
    return [stride for stride, extent in zip(x.stride(), x.shape, strict=True) if extent > 1 and x.numel()]
