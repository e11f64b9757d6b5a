import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings
from support import SMOLLM, TARGETS, save_llama

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # With PyTorch loaded, each full collection walks a million objects.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("BITLATHE_")]:
        del os.environ[name]
    folder = tmp_path_factory.mktemp("cache")
    os.environ["BITLATHE_CACHE"] = str(folder)
    yield
    shutil.rmtree(folder)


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
