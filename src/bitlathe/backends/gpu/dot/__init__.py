"""A user's `dot` on tensor cores: its factors' way into shared memory, and from there to `mma` or `wgmma`."""
