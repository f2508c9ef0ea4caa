"""The examples in docs/own-loop.md and docs/distributed.md."""

import re
import runpy
import shlex

import pytest

from stepsafe.storage import CheckpointStore
from stepsafe.tasks.specs.job_file import parse_yaml, validate
from stepsafe.tasks.specs.train import TrainJob
from tests.support.command import ROOT, invoke
from tests.support.ranks import on_ranks


def block(page, containing, language="python"):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(each for each in blocks if containing in each)


def run_script(text, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(text, {"__name__": "__main__"})


def test_the_loop_learns_and_can_be_forked_and_rewound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_script(block("own-loop.md", "def train"), tmp_path)
    losses = [row["loss"] for row in CheckpointStore("runs/mine").log()]
    assert sum(losses[-10:]) < sum(losses[:10])
    for line in block("own-loop.md", "fork", "sh").splitlines():
        assert invoke(*shlex.split(line)[1:]).returncode == 0
    assert CheckpointStore("runs/mine-2").steps() == [100]


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("page", "containing", "name"), [("own-loop.md", "nightly", "fit"), ("distributed.md", "cluster", "node")]
)
def test_the_flows_can_be_defined(tmp_path, monkeypatch, page, containing, name):
    (tmp_path / "train.py").write_text(block("own-loop.md", "def train"))
    (tmp_path / "flows_of_mine.py").write_text(block(page, f"def {containing}"))
    monkeypatch.syspath_prepend(tmp_path)
    assert runpy.run_path(str(tmp_path / "flows_of_mine.py"))[name].name == name


@pytest.mark.e2e
def test_the_sharded_loop_runs_on_two_ranks(tmp_path):
    on_ranks(2, run_script, block("distributed.md", "parallelize"), tmp_path)
    assert CheckpointStore(tmp_path / "runs/wide").load().state["model"]["0.weight"].shape == (8, 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_dcp_example_saves_and_then_loads(tmp_path):
    for _ in range(2):
        run_script(block("distributed.md", "StepsafeWriter"), tmp_path)
    store = CheckpointStore(tmp_path / "runs/dcp")
    first, second = (store.read(entry).state["model"]["weight"] for entry in store.history())
    assert first.equal(second)


def test_the_resources_line_is_valid():
    keys = parse_yaml(block("distributed.md", "resources", "yaml")).value
    assert validate(TrainJob, keys | {"name": "wide", "recipe": "mine:train"}).resources.processes == 4
