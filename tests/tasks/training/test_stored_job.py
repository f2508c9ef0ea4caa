"""Half-done jobs as each format version stored them. They are never written again: every release must finish them."""

import shutil
from pathlib import Path

import pytest

from tests.tasks.training import test_any_loop as any_loop
from tests.tasks.training.loops import result, train

STORED = Path(__file__).with_name("stored")
ANOTHER_CPU = {"rel": 1e-4}
TRAPS = ["summed_gradients", "thawed_layer", "eval_mode", "growing_buffer", "changed_attribute", "added_group"]
TRAPS += ["new_attribute", "sparse_momentum", "lazy_layer", "every_generator"]


def loop_with_traps(url, **cut):
    return any_loop.attempt(url, {getattr(any_loop, name): 2 for name in TRAPS}, "weighted", 5, **cut)[0]


def test_format_1_keeps_its_order_of_samples_and_its_seeds(url, undisturbed):
    shutil.copytree(STORED / "format-1", url)
    assert min(train(url)) == 4
    losses = [[row["loss"] for row in each["log"]] for each in (result(url), undisturbed)]
    assert losses[0] == pytest.approx(losses[1], **ANOTHER_CPU)


def test_format_2_keeps_its_sampler_and_the_state_outside_state_dicts(url, tmp_path):
    shutil.copytree(STORED / "format-2", url)
    expected = {index: loss for index, loss in loop_with_traps(tmp_path / "whole").items() if index >= 5}
    assert loop_with_traps(url) == pytest.approx(expected, **ANOTHER_CPU)
