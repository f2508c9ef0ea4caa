"""Half-done jobs as each format version stored them. They are never written again: every release must finish them."""

import shutil
from pathlib import Path

import pytest

from stepsafe.storage import CheckpointStore
from tests.tasks.training import traps
from tests.tasks.training.loops import train
from tests.tasks.training.test_any_loop import attempt

STORED = Path(__file__).with_name("stored")
LOOP = {
    "traps": [traps.RunningMean, traps.Memory, traps.Noise, traps.Mode, traps.Thawed, traps.Lazy, traps.Growing],
    "data": "weighted",
    "update_every": 2,
    "clear_every": 2,
}


def assert_same_losses(url, undisturbed):
    found, expected = ([row["loss"] for row in CheckpointStore(each).log()] for each in (url, undisturbed))
    assert found == pytest.approx(expected, rel=1e-4)  # the stored job was begun on another CPU


def test_format_1_keeps_its_order_of_samples_and_its_seeds(url, tmp_path):
    shutil.copytree(STORED / "format-1", url)
    assert min(train(url)) == 4
    train(tmp_path / "whole")
    assert_same_losses(url, tmp_path / "whole")


def test_format_2_keeps_its_sampler_and_the_state_outside_state_dicts(url, tmp_path):
    shutil.copytree(STORED / "format-2", url)
    assert attempt(url, LOOP) == [5, 6, 7]
    attempt(tmp_path / "whole", LOOP)
    assert_same_losses(url, tmp_path / "whole")
