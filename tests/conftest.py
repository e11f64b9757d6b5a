import gc
import os
import random
import shutil
import tempfile
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

from tests.support.cpus import TARGETS
from tests.support.models import SMOLLM, save_llama
from tests.support.sampling import USUAL_EXAMPLES

SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("whole", SEEDED, max_examples=USUAL_EXAMPLES)
settings.register_profile("sample", SEEDED, max_examples=USUAL_EXAMPLES // 4)
gc.set_threshold(50_000)

BETWEEN = TARGETS[1:-1]  # Neither the baseline nor this machine's best.
GPU_MODULES = ("test_gpu_copies", "test_gpu_graphs", "test_gpu_products")


def pytest_addoption(parser):
    parser.addoption(
        "--sweeps",
        choices=("all", "sample", "rest"),
        default="all",
        help="the part that `make test` runs, or that of `make test-sweeps`: see Tests in docs/architecture.md",
    )


def pytest_configure(config):
    """The workers and every subprocess inherit this environment, and so share one cache, which starts empty."""
    settings.load_profile("sample" if config.getoption("--sweeps") == "sample" else "whole")
    if hasattr(config, "workerinput"):
        return
    for name in [name for name in os.environ if name.startswith("BITLATHE_")]:
        del os.environ[name]
    cache = tempfile.TemporaryDirectory(prefix="bitlathe-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["BITLATHE_CACHE"] = cache.name
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each subprocess would spend a second on our source.
    # Idle threads of one worker would spin on the core that the other needs.
    os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
    os.environ["TEST_ON_CARD"] = "1" if config.getoption("markexpr") == "gpu" else ""


def mark_for_the_card(items):
    """Tests that take their target from gpus.py need the card whenever it takes the emulator's place."""
    from tests.support.gpus import CARD_TARGETS, GPU_TARGETS

    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        takes_a_gpu = item.path.stem in GPU_MODULES or any(isinstance(v, str) and v in GPU_TARGETS for v in values)
        if takes_a_gpu and {"GPU_TARGETS", "NEWEST"} & vars(item.module).keys() and GPU_TARGETS == CARD_TARGETS:
            item.add_marker("gpu")
        if item.get_closest_marker("gpu") and not CARD_TARGETS:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_modifyitems(config, items):
    mark_for_the_card(items)
    if (part := config.getoption("--sweeps")) == "all":
        return
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            sweeps[item.function].append(item)
    rest = {item for cases in sweeps.values() for item in random.Random(0).sample(cases, 3 * len(cases) // 4)}
    # Or the sample would take the longer, the more instruction sets that a machine has.
    rest |= {item for item in items if hasattr(item, "callspec") and item.callspec.params.get("target") in BETWEEN}
    rest |= {item for item in items if item.get_closest_marker("slow")}
    shortened = {item for item in items if is_hypothesis_test(item.function)}
    chosen = set(items) - rest if part == "sample" else rest | shortened
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_collection_finish():
    gc.freeze()  # With PyTorch loaded, each full collection would walk a million objects.


@pytest.fixture(params=TARGETS)
def target(request):
    """One target of each instruction set that this machine can run."""
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def smollm():
    from bitlathe.checkpoints.locate import locate
    from bitlathe.progress import silent

    return locate(SMOLLM, lambda checkpoint: None, silent)
