"""The kernel language: builds and rewrites IR."""
