"""Finding and reading models as they are published."""
