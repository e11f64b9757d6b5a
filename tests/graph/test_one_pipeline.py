"""`explain` shows, and `export` ships, the very kernels that run, for every front end."""

import hashlib
import re
from contextlib import contextmanager
from weakref import WeakValueDictionary

import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe import lang
from bitlathe.codegen import machine, pipeline
from bitlathe.codegen.dump import Dump
from bitlathe.exporting.export import write_export
from bitlathe.exporting.subjects import of_expression, of_model
from bitlathe.llm.precision import Precision
from bitlathe.progress import silent
from bitlathe.runtime import loader
from bitlathe.targets.host import host
from tests.support.arrays import normal

W, PACKED = normal(48, 40, seed=1), bl.quantize(normal(24, 40, seed=2), "int4_g32")


@pytest.fixture
def kernels(monkeypatch):
    """Collects the name and the assembly of each kernel that is compiled."""
    found, simplify = [], pipeline.simplify
    monkeypatch.setenv("BITLATHE_CACHE_GB", "0")
    monkeypatch.setattr(loader, "_read", lambda key: None)

    def noted(kernel):
        found.append(kernel)
        return simplify(kernel)

    @contextmanager
    def collecting():
        monkeypatch.setattr(loader, "_loaded", WeakValueDictionary())
        found.clear()
        yield (digests := set())
        digests.update((kernel.name, assembly(kernel)) for kernel in [*found])

    monkeypatch.setattr(pipeline, "simplify", noted)
    return collecting


def assembly(kernel):
    text = machine.assembly(pipeline.llvm_module(kernel, host(), Dump(kernel.name))[0], host())
    return hashlib.sha256(re.sub("#.*", "", text).encode()).hexdigest()  # Comments hold the names of arrays.


def compare(kernels, run, explain, export):
    """The names of the kernels that are explained. Running and exporting add only the pool and the early stage."""
    with kernels() as explained:
        explain().emit("llvm")
    for action in (run, export):
        with kernels() as compiled:
            action()
        assert explained <= compiled
        assert {name for name, _ in compiled - explained} <= {
            "rule",
            "custom",
            "driver",
            "binder",
            "worker",
            "member",
            "team_driver",
        }
    return sorted(name for name, _ in explained)


def twice(x):
    return x @ W + np.tanh(x @ W)


def softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def quantised(x):
    return bl.linear(bl.einsum("ik,kj->ij", x, W), PACKED, activations="int8_g32")


@pytest.mark.parametrize(
    ("function", "names"),
    [(twice, ["contraction"]), (softmax, ["fused"]), (quantised, ["contraction", "contraction"])],
)
def test_a_function(function, names, kernels, tmp_path):
    x = normal(33, 48)
    run, explain = lambda: lang.function(function)(x), lambda: bl.explain(function, example_inputs=[x])
    assert compare(kernels, run, explain, lambda: bl.export(function, [x], tmp_path)) == names


def test_an_einsum_and_its_index_expression(kernels, tmp_path):
    text, sizes = "C[i,j] += A[i,k] * B[k,j]", {"i": 35, "j": 40, "k": 48}
    run, explain = lambda: bl.einsum("ik,kj", normal(35, 48), W), lambda: bl.explain(text, sizes=sizes)
    subject = of_expression(text, sizes, {}, {})
    assert compare(kernels, run, explain, lambda: write_export(subject, tmp_path, host(), silent)) == ["contraction"]


def test_a_product_that_an_expression_states_twice_is_computed_once():
    text = "P[i,j] += X[i,k] * W[k,j]; Q[i,j] += X[i,k] * W[k,j]; Y[i,j] = P[i,j] + tanh(Q[i,j])"
    (kernel,) = bl.explain(text, sizes={"i": 35, "j": 40, "k": 48}).to_dict()["kernels"]
    assert (kernel["kind"], kernel["calls"]) == ("contraction", 1)


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = torch.nn.Parameter(torch.tensor(W)), torch.nn.LayerNorm(40)

    def forward(self, x):
        return self.norm(x @ self.weight + torch.tanh(x @ self.weight))


@torch.no_grad()
def test_a_module(kernels, tmp_path):
    module, x, frozen = Twice().eval(), torch.tensor(normal(33, 48)), {"freeze": True}
    run = torch.compile(module, backend="bitlathe", options=frozen)
    explain, export = (
        lambda: bl.explain(module, example_inputs=[x], options=frozen),
        lambda: bl.export(module, [x], tmp_path),
    )
    assert compare(kernels, lambda: run(x), explain, export) == ["contraction", "fused"]


@pytest.mark.sweep
def test_a_language_model(kernels, tiny, tmp_path):
    def export():
        write_export(of_model(tiny, None, Precision.parse("int4_g32"), host(), silent), tmp_path, host(), silent)

    names = compare(kernels, lambda: bl.LLM(tiny, "int4_g32"), lambda: bl.explain(tiny, weights="int4_g32"), export)
    assert {"attention", "contraction", "encode"} <= {*names}
