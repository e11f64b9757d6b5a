"""Time Bitlathe on a GPU, most important first: products beside cuBLAS and PyTorch's int4 kernel, attention beside
PyTorch's, and a random model of Llama-3-8B's shape. Each result is checked, and each figure is printed as it comes.
"""

import argparse
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, Final

import torch
from gpu_cases import CUBLAS, Products, attention_sides, model_rates
from gpu_method import Card, Rehearsal, print_heading, print_row
from method import OURS
from random_llama import LLAMA_3_8B

import bitlathe as bl
from bitlathe.formats.format import BUILT_IN
from bitlathe.formats.names import weight_format
from bitlathe.targets.host import find_target

PARTS: Final = ("products", "attention", "model")
FORMATS: Final = ("int4_g128", "uint4_g128", *(name for name, f in BUILT_IN.items() if f.element.bits == 4), "f16")
AIMS: Final = {1: 3.3, 16: 3.3, 32: 2.5, 4096: 0.85}  # By the rows: the speed of 4-bit weights over cuBLAS's in f16.
_DECODING_AIM: Final = 0.75  # The share of the measured bandwidth at which one sequence reads the weights.


@dataclass(frozen=True, slots=True)
class Sizes:
    layers: Sequence[Sequence[tuple[int, int]]]  # N and K, in sets of falling importance.
    rows: Sequence[int]
    attention: Sequence[tuple[int, int, int]]  # Sequences, queries and keys.
    config: Mapping[str, Any]
    model: tuple[int, int, int]  # A prompt's tokens, decoded tokens, and sequences that decode together.


_REAL: Final = Sizes(
    [[(4096, 4096), (14336, 4096)], [(8192, 28672), (14336, 57344)]],  # Llama-3-8B's, and then Ladder's.
    (1, 16, 32, 128, 4096),
    [(1, 4096, 4096), (1, 1, 8192), (32, 1, 2048), (8, 512, 512)],
    LLAMA_3_8B,
    (2048, 128, 32),
)
_SMALL_LLAMA: Final = LLAMA_3_8B | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 256,
}
_REHEARSED: Final = Sizes([[(512, 256)]], (1,), [(1, 16, 16), (1, 1, 32)], _SMALL_LLAMA, (2, 1, 2))


class Report:
    def __init__(self, card: Card, sizes: Sizes, formats: Sequence[str]) -> None:
        self.card, self.sizes, self.formats, self.failures = card, sizes, formats, list[str]()

    def products(self) -> None:
        """The first format takes every shape before the others take any."""
        print_heading("Weights", "M x N x K", "Bitlathe, us", "Peers, us (our speed over theirs)", "Aim")
        for formats, layers in product((self.formats[:1], self.formats[1:]), self.sizes.layers):
            for format, (n, k) in product(formats, layers):
                with self._case(f"{format}, {n} x {k}"):
                    self._layer(format, n, k)

    def _layer(self, format: str, n: int, k: int) -> None:
        products, aims = Products(self.card, format, n, k), AIMS if weight_format(format).element.bits == 4 else {}
        for m in self.sizes.rows:
            with self._case(f"{format}, {m} x {n} x {k}"):
                times = self.card.microseconds(products.sides(m))
                aim = verdict(times[CUBLAS] / times[OURS], aims[m], f"{aims[m]}x") if m in aims else ""
                print_row(format, f"{m} x {n} x {k}", *_beside_peers(times), aim)

    def attention(self) -> None:
        print_heading("Attention: sequences x queries x keys", "Bitlathe, us", "Peers, us (our speed over theirs)")
        for shape in self.sizes.attention:
            with self._case(f"attention, {(name := ' x '.join(map(str, shape)))}"):
                times = self.card.microseconds(attention_sides(self.card, self.sizes.config, *shape))
                print_row(name, *_beside_peers(times))

    def model(self) -> None:
        with self._case("the model"):
            bandwidth, format = self.card.bandwidth(), self.formats[0]
            torch.cuda.empty_cache()
            print_heading(f"The model in {format}", "Tokens a second", f"Share of {bandwidth / 1e9:,.0f} GB/s", "Aim")
            rates = model_rates(self.card, self.sizes.config, format, *self.sizes.model)
            for number, (work, rate, streamed) in enumerate(rates):
                aim = verdict(streamed / bandwidth, _DECODING_AIM, f"{_DECODING_AIM:.0%}") if streamed else ""
                print_row(work, f"{rate:,.1f}", f"{streamed / bandwidth:.0%}" if streamed else "", aim * (number == 0))

    @contextmanager
    def _case(self, name: str) -> Iterator[None]:
        """Time on a card is scarce, so one failure does not stop the rest."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failures.append(name)


def verdict(measured: float, aim: float, shown: str) -> str:
    return f"{shown}: {'met' if measured >= aim else 'missed'}"


def _beside_peers(times: Mapping[str, float]) -> tuple[str, str]:
    peers = (f"{peer} {each:.1f} ({each / times[OURS]:.2f}x)" for peer, each in times.items() if peer != OURS)
    return f"{times[OURS]:.1f}", ", ".join(peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="the model takes the first")
    parser.add_argument("--rehearse", action="store_true", help="try the script at small sizes, with no card")
    arguments = parser.parse_args()
    card, sizes = (Rehearsal(), _REHEARSED) if arguments.rehearse else (Card(), _REAL)
    try:
        target, _ = find_target(card.target), [*map(weight_format, arguments.formats)]
    except bl.BitlatheError as error:
        raise SystemExit(f"error: {error}") from None
    torch.manual_seed(0)
    print(f"{card.name}: {target.name}, PyTorch {torch.__version__}")
    report = Report(card, sizes, arguments.formats)
    with torch.no_grad():
        for part in arguments.only:
            getattr(report, part)()
    if report.failures:
        raise SystemExit(f"error: these failed, as shown above: {'; '.join(report.failures)}.")


if __name__ == "__main__":
    main()
