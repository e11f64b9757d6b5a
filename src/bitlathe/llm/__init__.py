"""Language models: architectures, the KV cache and generation."""
