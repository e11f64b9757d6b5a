"""What `make test` runs of a long test."""

import math

from hypothesis import settings

USUAL_EXAMPLES = 100


def examples(count):
    """Those of a Hypothesis test. The sample takes the same share of them as of the usual number."""
    return settings(max_examples=math.ceil(count * settings().max_examples / USUAL_EXAMPLES))
