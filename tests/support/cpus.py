"""The CPUs that tests run on."""

from bitlathe.targets.host import CPUS, find_target, host, runnable_targets

TARGETS = list({find_target(name).family.name: name for name in [*runnable_targets(), host().name]}.values())
EVERY_FAMILY = list({family.name: name for name, (family, _) in CPUS.items()}.values())  # Whether or not it runs here.
