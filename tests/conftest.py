import atexit
import gc
import inspect
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from tests.support.cpus import TARGET_CASES
from tests.support.models import SMOLLM, save_llama
from tests.support.sampling import SEEDED

settings.register_profile("seeded", SEEDED)
settings.load_profile("seeded")
gc.set_threshold(50_000)

TARGET_NAMES = {"GPU_TARGETS", "MIDDLE", "NEWEST"}  # Those of gpus.py, which stand for the card under `pytest -m gpu`.


def pytest_configure(config):
    """The workers and every subprocess inherit this environment, and so share one cache, which starts empty."""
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


def pytest_ignore_collect(collection_path):
    """A machine with a card need not have the libraries that only the other tests import."""
    if os.environ.get("TEST_ON_CARD") and collection_path.match("test_*.py"):
        return not any(word in collection_path.read_text() for word in (*TARGET_NAMES, "mark.gpu")) or None
    return None


def pytest_collection_modifyitems(items):
    """Tests that take their target from gpus.py need the card whenever it takes the emulator's place."""
    from tests.support.gpus import CARD_TARGETS, GPU_TARGETS

    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        takes_a_gpu = GPU_TARGETS == CARD_TARGETS and (
            item.path.stem.startswith(("test_gpu_", "test_device_"))
            or TARGET_NAMES & {*inspect.unwrap(item.function).__code__.co_names}
            or any(isinstance(value, str) and value in GPU_TARGETS for value in values)
        )
        if takes_a_gpu and TARGET_NAMES & vars(item.module).keys():
            item.add_marker("gpu")
        if item.get_closest_marker("gpu") and not CARD_TARGETS:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.freeze()  # With PyTorch loaded, each full collection would walk a million objects.
    atexit.register(gc.unfreeze)  # Or Triton would report, at exit, all that was frozen as leaked.


def pytest_runtest_logfinish():
    """What outlives a test mostly outlives the run, so later collections need not walk it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=TARGET_CASES)
def target(request):
    """One target of each instruction set that this machine can run."""
    return request.param


@pytest.fixture
def fake(monkeypatch):
    """A stand-in for NVIDIA's driver."""
    from tests.support.fake_cuda import FakeDriver, forget_cards

    forget_cards()
    yield FakeDriver(monkeypatch)
    forget_cards()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the Hugging Face Hub, and an empty cache for its client."""
    from tests.support.fake_hub import FakeHub

    fake = FakeHub()
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", fake.client())
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT_FACTORY", fake.client)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return fake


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
