"""A half-done command job as format 2 stored it. It is never written again: every release must finish it."""

import shutil
from pathlib import Path

import pytest

from stepsafe.storage.job import Job
from stepsafe.storage.store import CheckpointStore

pytestmark = pytest.mark.e2e

STORED = Path(__file__).with_name("stored")


def test_format_2_goes_on_in_the_middle_of_an_epoch(lab):
    program = lab((STORED / "train.py").read_text())
    shutil.copytree(STORED / "format-2", program.url)
    # The stored command is `sh run.sh`, since the tests' own has paths that change.
    (program.folder / "run.sh").write_text("exec $PROGRAM\n")
    (resumed,) = program.attempt(command=["sh", "run.sh"], environment={"PROGRAM": " ".join(program.command)}).values()
    (bare,) = program.bare().values()
    assert program.steps == [5, 6, 7, 8]
    assert resumed[0] == pytest.approx(bare[0], rel=1e-4)  # the stored job was begun on another CPU
    assert resumed[1] == bare[1], "the same random numbers follow"
    assert [row["loss"] for row in CheckpointStore(Job(program.url)).log()] == resumed[0]
