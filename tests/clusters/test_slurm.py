"""Batch jobs on a real Slurm, with no Prefect server."""

import os
import signal
import sys

import pytest

from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, job_status
from tests.deployments.steered import SteeredJob
from tests.support import slurm as real
from tests.support.command import ROOT, stepsafe
from tests.support.stack import Stack, eventually
from tests.tasks.training.loops import result
from tests.tasks.training.test_flow import job_file

EXAMPLE = ROOT / "examples/train.sbatch"
PROGRAM = """
import os, pathlib, time, torch
rank = int(os.environ["SLURM_PROCID"])
meeting = f"file://{os.getcwd()}/meet-{os.environ.get('SLURM_RESTART_COUNT')}"
torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(40):
    time.sleep(0.5 * (step > 5 and os.path.exists("slowly")))
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
pathlib.Path(f"weights-{rank}").write_text(repr(model.module.weight.tolist()))
"""


@pytest.fixture(scope="module")
def slurm():
    with real.running() as slurm:
        yield slurm


def submit(slurm, job, *options):
    return slurm.submit(*options, EXAMPLE, job.file, CONTROL=str(job.control))


@pytest.mark.parametrize("partition", ["requeued", "warned", "cancelled"])
def test_a_job_that_is_preempted_twice_ends_by_itself_with_the_same_bytes(slurm, tmp_path, partition):
    job = SteeredJob(tmp_path, "preempted", holds=[7, 12])
    number = submit(slurm, job, f"--partition={partition}")
    for place in (7, 12):
        job.reach(place)
        slurm.preempt()
    assert slurm.ending(number) == ("COMPLETED", 2), slurm.log(number)
    assert job.steps_computed() == list(range(20))
    job.assert_same_as_undisturbed()


def test_with_a_prefect_server_it_shows_there_and_is_still_requeued(slurm, tmp_path):
    job = SteeredJob(tmp_path, "watched", holds=[7])
    with Stack(tmp_path) as stack:
        stack.start_server()
        number = slurm.submit(EXAMPLE, job.file, CONTROL=str(job.control), PREFECT_API_URL=f"{stack.address}/api")
        job.reach(7)
        slurm.preempt()
        assert slurm.ending(number) == ("COMPLETED", 1), slurm.log(number)
        assert len(stack.call("POST", "/flow_runs/filter", {})) == 2
    assert job.steps_computed() == list(range(20))


def test_it_saves_before_the_time_limit_and_keeps_its_budget(slurm, tmp_path):
    job = SteeredJob(tmp_path, "limited", holds=[7], budget={"max_steps": 11})
    number = submit(slurm, job, "--time=2")
    assert slurm.ending(number) == ("COMPLETED", 1), slurm.log(number)
    assert "Saving and stopping" in slurm.log(number)
    assert (job.steps_computed(), job.status().state) == (list(range(11)), "paused")


def test_only_its_own_element_of_an_array_is_requeued_on_a_warning(slurm, tmp_path):
    job = SteeredJob(tmp_path, "element", holds=[7])
    script = f'[ "$SLURM_ARRAY_TASK_ID" = 0 ] || exec stepsafe run {job.file}'
    number = slurm.submit("--array=0-1", f"--wrap={script}", CONTROL=str(job.control))
    os.kill(job.reach(7)["flow"], signal.SIGUSR1)
    assert [slurm.ending(f"{number}_{element}") for element in (1, 0)] == [("COMPLETED", 1), ("COMPLETED", 0)]
    job.assert_same_as_undisturbed()


def test_scancel_saves_and_is_final(slurm, tmp_path):
    job = SteeredJob(tmp_path, "unwanted", holds=[7])
    number = submit(slurm, job)
    job.reach(7)
    slurm("scancel", number)
    assert slurm.ending(number) == ("CANCELLED", 0), slurm.log(number)
    assert job.status().step == 8


def test_a_failure_that_repeats_is_final(slurm, tmp_path):
    job = SteeredJob(tmp_path, "broken", retries=0)
    (job.control / "fail-0").touch()
    number = submit(slurm, job)
    assert slurm.ending(number) == ("FAILED", 0), slurm.log(number)
    assert "told to *fail*" in slurm.log(number)


def test_restarts_that_save_nothing_are_given_up(slurm, tmp_path):
    job = SteeredJob(tmp_path, "fruitless", holds=["load"], retries=1)
    number = submit(slurm, job)
    for _ in range(2):
        os.kill(job.reach("load")["flow"], signal.SIGUSR1)
    assert slurm.ending(number) == ("FAILED", 1), slurm.log(number)
    assert "2 times in a row with no new step" in slurm.log(number)


def test_the_tasks_of_srun_are_ranks_and_outlive_each_others_death(slurm, tmp_path):
    for name in ("srun", "torchrun"):
        (tmp_path / name).mkdir()
    reference = stepsafe("run", job_file(tmp_path / "torchrun", resources={"processes": 2}), "--direct")
    assert reference.returncode == 0, reference.stderr
    number = slurm.submit("--ntasks=2", EXAMPLE, job_file(tmp_path / "srun", "kill-3-1", "term-4-1", "kill-6-0"))
    assert slurm.ending(number) == ("COMPLETED", 1), slurm.log(number)
    assert result(str(tmp_path / "srun/job")) == result(str(tmp_path / "torchrun/job"))
    assert len(job_status(Job(tmp_path / "srun/job")).attempts) == 4
    assert not (tmp_path / "srun/.srun").exists()


def test_exec_protects_the_ranks_that_srun_starts(slurm, tmp_path):
    def submit_in(name, prefix):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "train.py").write_text(PROGRAM)
        script = f"exec {prefix} srun {sys.executable} train.py"
        output = f"--output={slurm.folder}/slurm-%j.out"
        return slurm.submit("--ntasks=2", f"--chdir={folder}", output, f"--wrap={script}", GLOO_SOCKET_IFNAME="lo")

    assert slurm.ending(submit_in("bare", "")) == ("COMPLETED", 0)
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/slowly").touch()
    number = submit_in("kept", f"stepsafe exec {tmp_path}/job --set checkpoint.every_steps=2 --")
    eventually(lambda: committed_steps(Job(tmp_path / "job")) >= 6, what=lambda: slurm.log(number))
    slurm.preempt()
    eventually(lambda: slurm.facts(number)["Restarts"] == "1")
    (tmp_path / "kept/slowly").unlink()
    assert slurm.ending(number) == ("COMPLETED", 1), slurm.log(number)
    assert job_status(Job(tmp_path / "job")).attempts[1].resumed_from >= 6
    assert CheckpointStore(tmp_path / "job").load().step == 40
    assert (tmp_path / "kept/weights-1").read_text() == (tmp_path / "bare/weights-1").read_text()


def test_exec_as_each_task_is_refused_with_the_fix(slurm, tmp_path):
    number = slurm.submit("--ntasks=2", f"--wrap=srun stepsafe exec {tmp_path}/job -- true")
    assert slurm.ending(number) == ("FAILED", 0)
    assert "Put srun inside" in slurm.log(number)
