"""The CPUs that tests run on."""

import pytest

from bitlathe.targets.host import CPUS, find_target, host, runnable_targets

TARGETS = list({find_target(name).family.name: name for name in [*runnable_targets(), host().name]}.values())
# `make test` takes the baseline and the best, or it would be the slower, the more instruction sets that a machine has.
TARGET_CASES = [pytest.param(name, marks=pytest.mark.sweep if name in TARGETS[1:-1] else ()) for name in TARGETS]
EVERY_FAMILY = list({family.name: name for name, (family, _) in CPUS.items()}.values())  # Whether or not it runs here.
