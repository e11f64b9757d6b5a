"""The benchmarks of `make gpu-check`, as far as they go with no card."""

import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.gpus import CARD_TARGETS
from tests.support.paths import ROOT


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.fixture
def run(monkeypatch, capsys):
    def rows(*arguments):
        from gpu import main

        monkeypatch.setattr(sys, "argv", ["gpu.py", *arguments])
        main()
        return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")]

    return rows


@pytest.mark.skipif(bool(CARD_TARGETS), reason="this machine has a card")
def test_it_stops_at_once_without_a_card(run):
    with pytest.raises(SystemExit, match=r"error: .* use a target such as emulate"):
        run()


def test_products_are_checked_and_timed_beside_their_peer(run):
    _, _, (format, shape, _, peers, aim) = run("--rehearse", "--only", "products", "--formats", "nvfp4")
    assert (
        (format, shape) == ("nvfp4", "1 x 512 x 256") and peers.startswith("cuBLAS f16") and aim.startswith("3.3x: m")
    )


def test_a_wrong_result_fails_the_run_but_does_not_end_it(run, monkeypatch, capsys):
    def linear(x, weight, target):
        exact = torch.zeros(1, 512)
        return exact + torch.nan if weight.format.minimum else exact

    monkeypatch.setattr("bitlathe.linear", linear)
    with pytest.raises(SystemExit, match="these failed, as shown above: nf4, 1 x 512 x 256; q4_k, 1 x 512 x 256"):
        run("--rehearse", "--only", "products", "--formats", "nf4", "q4_k")
    assert "the result of Bitlathe has a relative error of 1\n" in capsys.readouterr().err


@pytest.mark.sweep
def test_attention_and_the_model_are_checked_and_timed(run):
    names = [cells[0] for cells in run("--rehearse", "--only", "attention", "model") if cells[0] != "---"]
    assert names[1:3] == ["1 x 16 x 16", "1 x 1 x 32"]
    assert names[4:] == ["Decoding 1 tokens", "A prompt of 2", "Decoding 2 sequences"]


def test_pytorch_takes_the_shapes_that_its_int4_kernel_is_given():
    """The kernel has no form for the CPU, but PyTorch checks its arguments on tensors that hold nothing."""
    from gpu_cases import TorchInt4

    with FakeTensorMode():
        rows, x = torch.zeros(64, dtype=int), torch.empty(3, 256, dtype=torch.bfloat16)
        side = TorchInt4(256, rows, 2).side(x)
        assert [call().shape for call in side.calls] == [side.expected.shape] * 2 == [(3, 64)] * 2


def test_the_aims_are_for_rows_that_are_timed_and_the_formats_have_every_kind_of_4_bits():
    from gpu import _REAL, AIMS, FORMATS, verdict

    assert AIMS.keys() <= set(_REAL.rows) and {"int4_g128", "nf4", "mxfp4", "nvfp4", "q4_k", "iq4_xs"} <= set(FORMATS)
    assert [verdict(ratio, 2.5, "2.5x") for ratio in (2.49, 2.5)] == ["2.5x: missed", "2.5x: met"]
