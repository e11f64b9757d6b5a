"""The GPU's contraction template, with its `mma` and `wgmma` pipelines."""
