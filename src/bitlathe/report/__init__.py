"""Reports: `explain`, which sets the compiler's choices beside the least data movement, and the scores of `eval`."""
