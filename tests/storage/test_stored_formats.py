"""Jobs as each format version stored them. They are never written again: every later release must open them whole."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.format.sealed import FORMAT
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.storage.verification import verify_job
from tests.storage.helpers import assert_same, save_steps

STORED = Path(__file__).with_name("stored")
Point = collections.namedtuple("Point", "x y")


def expected_state(step):
    weight = torch.arange(6.0).view(2, 3) + step
    return {
        "model": collections.OrderedDict(weight=weight, tied=weight, column=weight[:, 1], half=weight.t().bfloat16()),
        "optimizer": {"state": {0: {"step": torch.tensor(step)}}, "groups": [{"betas": (0.9, 0.999), "fused": None}]},
        "arrays": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(0.5), np.dtype("U3")],
        "others": [Point(1j, float("-inf")), {"é"}, b"\0\xff", bytes(2000), 1 << 80, torch.float16, torch.Size([2])],
    }


@pytest.fixture(params=range(1, FORMAT + 1), ids="format {}".format)
def job(request, tmp_path):
    return Path(shutil.copytree(STORED / f"format-{request.param}", tmp_path / "job"))


def test_it_opens_whole_and_can_be_continued(job):
    store = CheckpointStore(job)
    assert store.steps() == [1, 2, 4]
    for step in store.steps():
        checkpoint = store.load(step)
        assert_same(checkpoint.state, expected_state(step))
        assert (checkpoint.metrics, checkpoint.metadata) == ({"loss": 1 / step}, {"note": "stored"})
    assert store.log() == [{"step": step, "loss": 1 / step} for step in (1, 2, 4)]
    status = job_status(Job(job))
    assert (status.state, status.total_steps, [each.ended for each in status.attempts]) == ("paused", 9, ["paused"] * 2)
    assert verify_job(Job(job)).ok
    assert save_steps(store, [5], keep_last=2).steps() == [1, 4, 5]  # 1 is pinned


def test_the_reader_in_the_docs_reads_it(job):
    page = (Path(__file__).parents[2] / "docs/format.md").read_text()
    names = {}
    exec(page.partition("## A reader")[2].split("```")[1].removeprefix("python"), names)
    step, tensors = names["read_newest"](job)
    assert step == 4
    assert_same(tensors["model.weight"], expected_state(4)["model"]["weight"])
