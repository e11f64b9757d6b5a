"""Graph passes that only a CPU wants."""
