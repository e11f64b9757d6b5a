"""Penalties for repetition, and biases, on a row of logits."""

from array import array

import numpy as np

from bitlathe.llm.sampler import Floats
from bitlathe.llm.sampling import Sampling


def penalised(logits: Floats, sampling: Sampling, tokens: list[int], prompt_length: int) -> Floats:
    """As in transformers, the repetition penalty counts the prompt. As at OpenAI, the other two do not."""
    logits, window = logits.copy(), sampling.repetition_window
    first = 0 if window is None else max(len(tokens) - window, 0)
    if (factor := sampling.repetition_penalty) != 1:
        seen = np.asarray(array("q", tokens[first:]))
        own = logits[seen]
        logits[seen] = np.where(own > 0, own / factor, own * factor)
    if sampling.frequency_penalty or sampling.presence_penalty:
        made, counts = np.unique(array("q", tokens[max(first, prompt_length) :]), return_counts=True)
        logits[made] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    if biases := sampling.logit_bias:
        logits[[*biases]] += [*biases.values()]
    return logits
