"""The blocks that a model is assembled from. Each is a frozen value that adds itself to a `Network`."""
