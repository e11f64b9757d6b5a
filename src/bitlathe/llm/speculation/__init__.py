"""Speculative decoding: guessing a sequence's next tokens, so that one step can check several."""
