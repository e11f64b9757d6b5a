"""`explain`: what the compiler chose, and how near that is to the least data movement."""
