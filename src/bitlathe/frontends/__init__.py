"""From what users write to graphs: arrays, einsum, traced functions, index expressions and kernels."""
