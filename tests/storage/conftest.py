import uuid

import pytest

from stepsafe.storage import files


@pytest.fixture(autouse=True)
def _no_backoff(monkeypatch):
    monkeypatch.setattr(files, "FIRST_BACKOFF_SECONDS", 0.001)


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "job")


@pytest.fixture
def memory_url():
    return f"memory://{uuid.uuid4().hex}"
