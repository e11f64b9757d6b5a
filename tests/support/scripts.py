"""Models whose tokens are scripted."""

import numpy as np

from bitlathe.checkpoints.folder import Folder
from bitlathe.llm.tokenizer import Tokenizer


def say(monkeypatch, folder, text):
    """Make every model say a text, over and over. Returns the list to which their prompts are added."""
    tokenizer, prompts, seen = Tokenizer(Folder(folder)), [], set()
    tokens = tokenizer.encode(text)

    def step(self, chunks):
        wanted = []
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence not in seen:
                seen.add(sequence)
                prompts.append(tokenizer.decode(sequence.tokens, spells_special=True))
            places = range(chunk.end - chunk.picked, chunk.end)
            wanted += [tokens[(place + 1 - sequence.prompt_length) % len(tokens)] for place in places]
        return [100 * np.eye(self.widths[0], dtype=np.float32)[wanted]]

    monkeypatch.setattr("bitlathe.llm.runner.Runner.step", step)
    return prompts
