import json
import os
from pathlib import Path

import psutil
import pytest

from tests.support.processes import wait_until


@pytest.fixture
def job_file(tmp_path):
    def write(**fields):
        path = tmp_path / "job.json"
        path.write_text(json.dumps({"name": "drilled", "store": "real-store", **fields}))
        return path

    return write


@pytest.fixture
def training_job(job_file):
    recipe = f"{Path(__file__).with_name('recipes.py')}:train"
    return lambda **parameters: job_file(kind="train", recipe=recipe, parameters=parameters)


@pytest.fixture
def generation_job(job_file, tmp_path):
    from tests.support.tiny import save_ddpm

    save_ddpm(tmp_path / "model")
    return lambda **fields: job_file(kind="generate", model="./model", batch_size=2, **fields)


@pytest.fixture(autouse=True)
def _no_process_is_left(monkeypatch, tmp_path):
    """Children inherit the mark, so that an orphan is found as well."""
    monkeypatch.setenv("DRILL_TEST", str(tmp_path))
    yield

    def marked():
        found = psutil.process_iter(["environ"])
        ours = (each for each in found if (each.info["environ"] or {}).get("DRILL_TEST") == str(tmp_path))
        return [each for each in ours if each.pid != os.getpid()]

    wait_until(lambda: not marked(), timeout=30, what="the drill's children to end")
