"""A model's config.json, as architectures read it."""

from bitlathe.checkpoints.config import Config

__all__ = ["Config"]
