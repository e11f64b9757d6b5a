"""A call and a training step of networks, beside eager PyTorch and Inductor. For a call, both compilers freeze."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Final

import torch
import torch._inductor.config
import transformers
from method import OURS, in_turn, print_table, rate_of
from torch import nn

_VARIANTS: Final = "f32", "f32, dynamic", "bf16", "bf16, dynamic"
_SECONDS: Final = 0.25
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


class Tagger(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(256, 256, 2), nn.Linear(256, 64)

    def forward(self, x: Any) -> Any:
        return self.head(self.lstm(x)[0])


class Whisper(nn.Module):  # type: ignore[misc]
    """Its encoder on 30 seconds of sound, and its decoder on the tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")

    def forward(self, sound: Any, tokens: Any) -> Any:
        return self.model(sound, decoder_input_ids=tokens, use_cache=False)[0]


def _mobilenet() -> Any:
    """Its statistics are those of one batch, or else its activations would vanish."""
    network = transformers.MobileNetV2Model(transformers.MobileNetV2Config(initializer_range=0.1, tf_padding=False))
    for layer in network.modules():
        layer.momentum = 1.0
    network.train()(torch.randn(2, 3, 224, 224))
    return network


NETWORKS: Final[dict[str, Callable[[], tuple[Any, ...]]]] = {
    "UNet": lambda: (UNet(), torch.randn(4, 3, 64, 64)),
    "DLRM": lambda: (Dlrm(), torch.randn(_BATCH, 13), torch.randint(_ROWS, (_TABLES, _BATCH, _BAG))),
    "LSTM": lambda: (Tagger(), torch.randn(64, 8, 256)),
    "MobileNet": lambda: (_mobilenet(), torch.randn(2, 3, 224, 224)),
    "whisper-tiny": lambda: (Whisper(), torch.randn(1, 80, 3000), torch.randint(5000, (1, 32))),
    "ResNet-18": lambda: (_resnet(), torch.randn(8, 3, 96, 96)),
    "GPT": lambda: (_gpt(), torch.randint(4096, (4, 128))),
}


def _call(run: Any, network: Any, inputs: list[Any], trains: bool) -> Any:
    """The output, or else all the gradients."""
    with torch.set_grad_enabled(trains):
        y = run(*inputs)
        y = y if torch.is_tensor(y) else y[0]
        return torch.autograd.grad(y.square().mean(), [*network.parameters()]) if trains else [y]


def _compiled(network: Any, side: str, freezes: bool, is_dynamic: bool) -> Any:
    if side == OURS:
        return torch.compile(
            network, backend="bitlathe", dynamic=is_dynamic, options={"freeze": freezes, "fallback": False}
        )
    if isinstance(network, Tagger):  # For another back end Dynamo skips its code, and from then on for ours too.
        return network
    return torch._inductor.config.patch(freezing=freezes)(torch.compile(network, dynamic=is_dynamic).forward)


def compare(name: str, trains: bool, variant: str, peers: list[str], rounds: int) -> list[str]:
    """In bf16 no side is exact, so each may be twice as far from the result in f32 as eager mode's is."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    network, *inputs = NETWORKS[name]()
    expected = _flat(_call(network.train(trains), network, inputs, trains))
    if "bf16" in variant:
        network, inputs = network.bfloat16(), [x.bfloat16() if x.is_floating_point() else x for x in inputs]
    sides = {"eager": network} | {
        side: _compiled(network, side, not trains, "dynamic" in variant) for side in (OURS, *peers)
    }
    runs = {side: partial(_call, each, network, inputs, trains) for side, each in sides.items()}
    errors = {side: float((_flat(run()) - expected).norm() / expected.norm()) for side, run in runs.items()}
    if not all(error <= max(0.01, 2 * errors["eager"]) for error in errors.values()):
        raise SystemExit(f"a side is wrong for {name}: {errors}")
    rates = in_turn({side: rate_of(run, 1e9, _SECONDS) for side, run in runs.items()}, rounds)
    cells = (f"{1000 / rates[side]:.1f} ({rates[OURS] / rates[side]:.2f})" for side in ("eager", *peers))
    return [f"{name}, {'a training step' if trains else variant}", f"{1000 / rates[OURS]:.1f}", *cells]


def _flat(parts: Any) -> Any:
    return torch.cat([part.detach().flatten().float() for part in parts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", nargs="*", choices=NETWORKS, default=[*NETWORKS][:5])
    parser.add_argument("--variants", nargs="*", choices=_VARIANTS, default=_VARIANTS)
    parser.add_argument("--steps", nargs="*", choices=NETWORKS, default=["UNet", "ResNet-18", "GPT"])
    parser.add_argument("--peers", nargs="*", default=["Inductor"])
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    work = [(name, False, variant) for name in given.calls for variant in given.variants]
    work += [(name, True, "f32") for name in given.steps]
    print_table(
        ["Milliseconds", OURS, "Eager", *given.peers], [compare(*each, given.peers, given.rounds) for each in work]
    )


if __name__ == "__main__":
    main()
