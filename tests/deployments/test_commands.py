"""An unedited program on a real server and pool worker."""

import json
import shutil
import subprocess
import sys

import pytest

from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, job_status
from tests.support.stack import eventually, kill_tree
from tests.tasks.programs.conftest import SCRIPTS, results_in
from tests.tasks.programs.test_loops import script

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

PROGRAM = script("""
    import time
    total_steps, data = 18, loader(24, workers=1)
    for epoch in range(3):
        for batch in data:
            learn(batch)
            print("my own line for step", step)
            while step == 4 and os.path.exists("hold"):
                time.sleep(0.05)
""")


@pytest.mark.timeout(1200)
def test_it_survives_its_machine_and_ends_over_three_scheduled_nights(hasty_stack, s3_url, tmp_path):
    stack, bare, folder = hasty_stack, tmp_path / "bare", tmp_path / "project"
    for each in (bare, folder):
        each.mkdir()
        shutil.copy(SCRIPTS / "common.py", each)
        (each / "train.py").write_text(PROGRAM)
    subprocess.run([sys.executable, "train.py"], cwd=bare, check=True)
    (folder / "hold").touch()
    job = {"kind": "command", "name": "nights", "store": s3_url, "command": [sys.executable, "train.py"], "retries": 0}
    (folder / "job.json").write_text(json.dumps(job | {"budget": {"max_steps": 6}, "checkpoint": {"every_steps": 3}}))
    machine = stack.start_worker("moving", "first")
    deployment = stack.deploy(folder / "job.json", "--pool", "moving", "--cron", "* * * * *")["id"]

    def runs(*names):
        wanted = {"deployments": {"id": {"any_": [deployment]}}, "flow_runs": {"state": {"name": {"any_": names}}}}
        return stack.call("POST", "/flow_runs/filter", {**wanted, "sort": "START_TIME_ASC"})

    eventually(lambda: committed_steps(Job(f"{s3_url}/nights")) == 3, what="the first checkpoint")
    (schedule,) = stack.call("GET", f"/deployments/{deployment}/schedules")
    ticking = f"/deployments/{deployment}/schedules/{schedule['id']}"
    stack.call("PATCH", ticking, {"active": False})  # the next night is far away when a machine is lost
    kill_tree(machine)
    (folder / "hold").unlink()
    stack.start_worker("moving", "second")
    (first_night,) = eventually(lambda: runs("BudgetSpent"), what="the first night's end")
    assert first_night["run_count"] == 2

    stack.call("PATCH", ticking, {"active": True})
    last_night = eventually(lambda: runs("Completed"), timeout=600, what="the last night")[0]["id"]
    assert results_in(folder) == results_in(bare)
    assert len(runs("BudgetSpent")) == 2
    assert [attempt.resumed_from for attempt in job_status(Job(f"{s3_url}/nights")).attempts] == [0, 3, 6, 12]
    assert "my own line for step 18" in eventually(
        lambda: (log := stack.logs(last_night)) and "finished" in log and log
    )
    assert stack.artifact(last_night, "progress") == 100
    assert "![loss curve]" in stack.artifact(last_night, "markdown")
