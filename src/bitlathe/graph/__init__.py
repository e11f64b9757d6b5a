"""Graphs of operations, and their lowering to a plan of kernels."""
