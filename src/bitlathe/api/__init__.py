"""Thin public faces over the compiler."""
