import contextlib
import os
import re
import signal

import pytest

from stepsafe import Paused, Run
from stepsafe.storage import CheckpointStore
from stepsafe.tasks.inputs.user_code import load_function
from stepsafe.tasks.progress import listening
from tests.support.command import ROOT
from tests.support.processes import free_port, start
from tests.tasks.recipes.helpers import outcome

EXAMPLE = ROOT / "examples/train-accelerate.py"


def run_example(url, kill_at=None):
    def after_step(progress):
        if progress.step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    with listening(after_step), Run(url, every_steps=2) as run:
        load_function(f"{EXAMPLE}:train")(run, total_steps=25)


@pytest.mark.e2e
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_prepared_objects_are_exact_after_a_kill_in_mid_epoch(precision, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    start(run_example, tmp_path / "unbroken").result()
    assert start(run_example, tmp_path / "killed", kill_at=17).wait() == -signal.SIGKILL
    assert CheckpointStore(tmp_path / "killed").steps()[-1] in (14, 16)  # an epoch has 10 steps
    start(run_example, tmp_path / "killed").result()
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "unbroken")


def as_rank(rank, port, url, **budget):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", ACCELERATE_USE_CPU="1")
    with contextlib.suppress(Paused), Run(url, **budget) as run:
        load_function(f"{EXAMPLE}:train")(run, total_steps=8)
    return run.tracked.objects()[0].__class__.__name__


@pytest.mark.e2e
def test_two_processes_resume_exactly(tmp_path):
    for name, budget in [("unbroken", {}), ("paused", {"max_steps": 3}), ("paused", {})]:
        port = free_port()
        ranks = [start(as_rank, rank, port, tmp_path / name, **budget) for rank in range(2)]
        assert [rank.result() for rank in ranks] == ["DistributedDataParallel"] * 2
    assert outcome(tmp_path / "paused") == outcome(tmp_path / "unbroken")


def test_the_change_in_the_docs_is_the_example():
    [change] = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)
    after = [line[1:].strip() for line in change.splitlines() if line[1:].strip() and not line.startswith("-")]
    source = iter(line.strip() for line in EXAMPLE.read_text().splitlines())
    assert len(after) > 5
    assert [line for line in after if line not in source] == []
