"""GGUF, llama.cpp's container."""
