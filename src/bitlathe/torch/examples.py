"""A module and its example inputs, as `explain` and `export` are given them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from bitlathe.errors import BitlatheError


def arguments_of(examples: Any) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments, from one example, a sequence of them, or a mapping of keywords."""

    def tensor(value: Any) -> Any:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    if isinstance(examples, Mapping):
        return [], {name: tensor(value) for name, value in examples.items()}
    return [*map(tensor, examples if isinstance(examples, tuple | list) else [examples])], {}


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def name_of(module: Any) -> str:
    return str(getattr(module, "__name__", type(module).__name__))


@contextmanager
def tracing(module: Any) -> Iterator[None]:
    try:
        yield
    except BitlatheError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"
        raise BitlatheError(
            f"cannot trace {name_of(module)} on these examples ({cause}). Check that it runs on them, in eval mode."
        ) from error
