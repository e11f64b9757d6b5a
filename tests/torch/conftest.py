import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def quick_dynamo(monkeypatch):
    """Spares each compilation a collection of garbage, a flush of the caches to time its guards, and a trace."""
    monkeypatch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *arguments: 0.0)
    # Dynamo writes its trace if this logger has a handler, and pytest gives one to any that does not propagate.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    with torch._dynamo.config.patch(run_gc_after_compile=False):
        yield
