import pytest

from stepsafe.storage.job import Job
from tests.support.command import ROOT

CHILD = "tests.tasks.process.child_functions"


@pytest.fixture(autouse=True)
def _children_can_import_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path / "job")
    job.identify("train", {})
    return job
