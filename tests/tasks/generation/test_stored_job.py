"""A half-done job as the first release stored it. It is never written again: every later release must finish it."""

import shutil
import sys
from pathlib import Path

import numpy as np

from tests.tasks.generation import builders
from tests.tasks.generation.jobs import Jobs
from tests.tasks.generation.test_jobs import steps_computed
from tests.tasks.replay.helpers import pixels

FIELDS = {"pipeline": "tests.generation.builders:ddpm", "scheduler": "DPMSolverMultistepScheduler", "count": 2}


def test_it_goes_on_from_its_second_batchs_second_step(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.generation.builders", builders)  # the name that the stored job has for it
    jobs = Jobs(tmp_path, **FIELDS)
    shutil.copytree(Path(__file__).with_name("stored") / "format-1", jobs.path)
    jobs.run()
    jobs.run(name="undisturbed")
    assert steps_computed(jobs) == [6, 2]
    for name in ("00000.png", "00001.png"):
        # It was begun on another machine, which may round differently.
        np.testing.assert_allclose(
            pixels(jobs.outputs / name), pixels(tmp_path / "runs/undisturbed/outputs" / name), atol=1
        )
