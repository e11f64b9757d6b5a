"""A call and a training step of networks with random weights, beside eager PyTorch and Inductor."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Final

import torch
import transformers
from method import OURS, in_turn, print_table, rate_of
from torch import nn

_WIDTHS: Final = 32, 64, 128
_TABLES, _ROWS, _BAG, _BATCH = 8, 100_000, 20, 256


class UNet(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        pairs = [*pairwise(_WIDTHS)]
        self.down = nn.ModuleList(_block(*pair) for pair in [(3, _WIDTHS[0]), *pairs])
        self.wider = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for narrow, wide in pairs[::-1])
        self.up = nn.ModuleList(_block(wide, narrow) for narrow, wide in pairs[::-1])
        self.head = nn.Conv2d(_WIDTHS[0], 2, 1)

    def forward(self, x: Any) -> Any:
        skips = []
        for block in self.down[:-1]:
            skips.append(x := block(x))
            x = nn.functional.max_pool2d(x, 2)
        x = self.down[-1](x)
        for wider, block in zip(self.wider, self.up, strict=True):
            x = block(torch.cat([wider(x), skips.pop()], 1))
        return self.head(x)


def _block(inputs: int, outputs: int) -> Any:
    layers = ((nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for n in (inputs, outputs))
    return nn.Sequential(*(layer for some in layers for layer in some))


class Dlrm(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(_ROWS, 64, mode="sum") for _ in range(_TABLES))
        self.bottom = nn.Sequential(nn.Linear(13, 512), nn.ReLU(), nn.Linear(512, 64), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(64 + (_TABLES + 1) ** 2, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(self, dense: Any, ids: Any) -> Any:
        dense = self.bottom(dense)
        features = torch.stack([dense, *(bag(ids[at]) for at, bag in enumerate(self.bags))], 1)
        return self.top(torch.cat([dense, (features @ features.mT).flatten(1)], 1))


def _resnet() -> Any:
    sizes: dict[str, Any] = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    return transformers.ResNetModel(transformers.ResNetConfig(**sizes))


def _gpt() -> Any:
    settings: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    settings |= {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 4096, "use_cache": False}
    settings |= dict.fromkeys(("bos_token_id", "eos_token_id"), 0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings))


NETWORKS: Final[dict[str, Callable[[], tuple[Any, ...]]]] = {
    "UNet": lambda: (UNet(), torch.randn(4, 3, 64, 64)),
    "DLRM": lambda: (Dlrm(), torch.randn(_BATCH, 13), torch.randint(_ROWS, (_TABLES, _BATCH, _BAG))),
    "ResNet-18": lambda: (_resnet(), torch.randn(8, 3, 96, 96)),
    "GPT": lambda: (_gpt(), torch.randint(4096, (4, 128))),
}


def _call(network: Any, inputs: list[Any], trains: bool) -> Any:
    """The output, or else all the gradients."""
    with torch.set_grad_enabled(trains):
        y = network(*inputs)
        y = y if torch.is_tensor(y) else y[0]
        return torch.autograd.grad(y.square().mean(), [*network.parameters()]) if trains else [y]


def compare(name: str, trains: bool, peers: list[str], rounds: int) -> list[str]:
    torch.manual_seed(0)
    torch._dynamo.reset()
    network, *inputs = NETWORKS[name]()
    sides = {"eager": network.train(trains)}
    sides |= {side: torch.compile(network, backend=side.lower(), dynamic=False) for side in (OURS, *peers)}
    runs = {side: partial(_call, each, inputs, trains) for side, each in sides.items()}
    expected, *others = (torch.cat([part.flatten() for part in run()]) for run in runs.values())
    if not all((other - expected).norm() < 0.01 * expected.norm() for other in others):
        raise SystemExit(f"a side is wrong for {name}")
    rates = in_turn({side: rate_of(run, 1e9) for side, run in runs.items()}, rounds)
    cells = (f"{1000 / rates[side]:.1f} ({rates[OURS] / rates[side]:.2f})" for side in ("eager", *peers))
    return [f"{name}, {'a training step' if trains else 'a call'}", f"{1000 / rates[OURS]:.1f}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", nargs="*", choices=NETWORKS, default=["UNet", "DLRM"])
    parser.add_argument("--steps", nargs="*", choices=NETWORKS, default=["UNet", "ResNet-18", "GPT"])
    parser.add_argument("--peers", nargs="*", default=["Inductor"])
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    work = [*((name, False) for name in given.calls), *((name, True) for name in given.steps)]
    rows = [compare(name, trains, given.peers, given.rounds) for name, trains in work]
    print_table(["Milliseconds", OURS, "Eager", *given.peers], rows)


if __name__ == "__main__":
    main()
