"""A model from transformers as a module from one tensor to one, which every peer can trace."""

from typing import Any

import torch


class Network(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        return self.model(x)[0]
