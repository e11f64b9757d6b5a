"""Building IR, from our own Python or from a user's, and rewriting it."""
