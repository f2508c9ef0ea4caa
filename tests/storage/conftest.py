import pytest

from stepsafe.storage.backends import files
from tests.storage import helpers


@pytest.fixture(autouse=True)
def _no_backoff(monkeypatch):
    monkeypatch.setattr(files, "FIRST_BACKOFF_SECONDS", 0.001)


@pytest.fixture(autouse=True)
def _every_hook_fires():
    helpers.waiting_hooks.clear()
    yield
    assert not helpers.waiting_hooks, "no request matched these hooks, so the test did not test what it says"
