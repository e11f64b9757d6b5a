"""From a user's Python to IR: the values of the kernel language, and the statements that `@kernel` accepts."""
