"""The scores of `bitlathe eval`, as a table and as a plot."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Final

from bitlathe.checkpoints.atomic import is_of_another_kind
from bitlathe.errors import BitlatheError
from bitlathe.llm.evaluation import Score

_HEADINGS: Final = (
    "weights",
    "MB",
    "bits",
    "perplexity",
    "KL divergence",
    "same top token",
    "prompt t/s",
    "decode t/s",
)
_PLOT_KINDS: Final = {".png": (b"\x89PNG",), ".svg": (b"<?xml", b"<svg"), ".pdf": (b"%PDF",)}  # How each starts.


def table(scores: Sequence[Score]) -> str:
    rows = [_HEADINGS, *map(_cells, scores)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def check_plot(path: Path) -> None:
    """Refuse a plot that cannot be written, before the minutes that scoring takes."""
    if path.suffix.lower() not in _PLOT_KINDS:
        raise BitlatheError(f"cannot plot to {path}. Give it one of the endings {', '.join(_PLOT_KINDS)}.")
    try:
        if not path.parent.is_dir():
            raise BitlatheError(f"cannot plot to {path}: there is no folder {path.parent}. Give --plot another path.")
        if is_of_another_kind(path, _PLOT_KINDS[path.suffix.lower()]):
            raise BitlatheError(f"{path} exists, and is not a {path.suffix} image. Give --plot another path.")
    except OSError as error:
        raise BitlatheError(f"cannot plot to {path}: {error.strerror}. Give --plot another path.") from error
    if not find_spec("matplotlib"):
        raise BitlatheError("--plot needs matplotlib. Install it with: pip install matplotlib")


def plot(scores: Sequence[Score], path: Path) -> None:
    """The distance from the first score's model, against size and against speed."""
    from matplotlib.figure import Figure

    check_plot(path)  # Again, since minutes have passed.
    reference, *others = scores
    figure = Figure(figsize=(11, 6), layout="constrained")
    by_size, by_speed = figure.subplots(1, 2, sharey=True)
    for number, score in enumerate(others):
        style = {"color": f"C{number % 10}", "marker": "osD^v"[number // 10 % 5], "s": 50}
        by_size.scatter(score.megabytes, score.kl_divergence, label=f" {_plain(score.name)}", **style)
        by_speed.scatter(score.decode_tokens_per_second, score.kl_divergence, **style)
    scale = "log" if all(score.kl_divergence for score in others) else "linear"
    by_size.set(xlabel="Weights, MB", ylabel="KL divergence, nats per token", yscale=scale)
    by_speed.set(xlabel="Decoding, tokens per second")
    for axes in (by_size, by_speed):
        axes.grid(alpha=0.3, which="both")
    figure.suptitle(f"Distance from {_plain(reference.name)}, which takes {reference.megabytes:.1f} MB")
    figure.legend(loc="outside lower center", ncols=max(100 // (max(len(score.name) for score in others) + 8), 1))
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise BitlatheError(f"cannot write {path}: {error.strerror}. Give --plot another path.") from error


def _cells(score: Score) -> tuple[str, ...]:
    return (
        score.name,
        f"{score.megabytes:.1f}",
        f"{score.bits_per_weight:.2f}",
        f"{score.perplexity:.3f}" if score.perplexity < 1e6 else f"{score.perplexity:.3g}",
        "-" if score.kl_divergence is None else f"{score.kl_divergence:.4f}",
        "-" if score.top_token_agreement is None else f"{score.top_token_agreement:.1%}",
        f"{score.prompt_tokens_per_second:.0f}",
        f"{score.decode_tokens_per_second:.1f}",
    )


def _plain(text: str) -> str:
    """Escape dollars, which start mathematics in matplotlib."""
    return text.replace("$", r"\$")
