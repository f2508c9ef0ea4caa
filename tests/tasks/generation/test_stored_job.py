"""Half-done jobs as each format version stored them. They are never written again: every release must finish them."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.tasks.generation import builders
from tests.tasks.generation.jobs import Jobs
from tests.tasks.generation.test_jobs import steps_computed
from tests.tasks.replay.helpers import pixels

FIELDS = {"pipeline": "tests.generation.builders:ddpm", "scheduler": "DPMSolverMultistepScheduler", "count": 2}


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_it_goes_on_from_its_second_batchs_second_step(tmp_path, monkeypatch, stored):
    monkeypatch.setitem(sys.modules, "tests.generation.builders", builders)  # the name that the stored job has for it
    jobs = Jobs(tmp_path, **FIELDS)
    shutil.copytree(Path(__file__).with_name("stored") / stored, jobs.path)
    jobs.run()
    jobs.run(name="undisturbed")
    assert steps_computed(jobs) == [6, 2]
    for name in ("00000.png", "00001.png"):
        # It was begun on another machine, which may round differently.
        np.testing.assert_allclose(
            pixels(jobs.outputs / name), pixels(tmp_path / "runs/undisturbed/outputs" / name), atol=1
        )
