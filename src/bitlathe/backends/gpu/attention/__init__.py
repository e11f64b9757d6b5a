"""The GPU's attention kernels."""
