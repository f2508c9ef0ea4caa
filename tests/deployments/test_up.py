"""`stepsafe up` on Postgres, with a store whose credentials are in a block."""

import contextlib
import os
import signal
import socket

import psutil
import pytest

from tests.deployments.steered import SteeredJob
from tests.support import s3
from tests.support.command import COMMAND, stepsafe
from tests.support.processes import free_port
from tests.support.stack import SHORT_WINDOWS, Stack, alive, eventually

pytestmark = pytest.mark.e2e


def test_a_job_goes_on_when_the_stack_is_up_again(tmp_path, postgres, s3_url, s3_endpoint):
    if postgres is None:
        pytest.skip("needs Postgres installed")
    job = SteeredJob(tmp_path, "local", store=s3_url, holds=[7], retries=0)
    keys = s3.environment(s3_endpoint)
    # Neither the stack nor `deploy` has the store's keys, nor the server's address.
    stripped = ["env", "-u", "PREFECT_API_URL", "-u", "AWS_ACCESS_KEY_ID", "-u", "AWS_SECRET_ACCESS_KEY", COMMAND]

    with Stack(tmp_path) as stack:

        def up():
            process = stack.launch("up", *stripped, "up", "--port", str(stack.port), "--database", postgres)
            eventually(lambda: (tmp_path / "up/stepsafe-up.address").exists() or process.poll() is not None)
            assert process.poll() is None, (tmp_path / "up.log").read_text()
            return process

        def stop(process):
            family = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(120) == 0
            assert not any(alive(member.pid) for member in family)

        process = up()
        stack.create_block("secret", "store", {"value": keys})
        options = ["--run", "--credentials", "store", "--job-variable", f"env.CONTROL={job.control}"]
        assert stack.launch("up", *stripped, "deploy", job.file, *options, **SHORT_WINDOWS).wait(300) == 0
        (run,) = stack.call("POST", "/flow_runs/filter", {"flow_runs": {"tags": {"all_": ["stepsafe"]}}})
        assert stack.http.get(stack.address, follow_redirects=True).text.lower().startswith("<!doctype html")
        job.reach(7, saved=5)
        stop(process)
        assert job.status().step == 8

        process = up()
        assert stack.ending(run["id"])["name"] == "Completed"
        stop(process)

    job.assert_same_as_undisturbed()
    assert job.steps_computed() == list(range(20))
    output = (tmp_path / "up.log").read_text()
    assert f"The Prefect UI is at {stack.address}" in output
    assert "Traceback" not in output
    assert not (tmp_path / "up/prefect.db").exists()


def test_what_up_cannot_use_is_named(tmp_path):
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as taken:
        busy = stepsafe("up", "--port", taken.getsockname()[1])
    assert (busy.returncode, "Choose another with --port" in busy.stderr) == (2, True)
    absent = stepsafe("up", "--database", f"postgresql://me:hunter2@127.0.0.1:{free_port()}/prefect")
    assert (absent.returncode, "Postgres cannot be reached" in absent.stderr) == (1, True)
    assert "hunter2" not in absent.stderr
