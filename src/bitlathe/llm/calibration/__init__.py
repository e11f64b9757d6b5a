"""Quantising a model by running it: its samples, each matrix's sensitivity and format, and the rounding itself."""
