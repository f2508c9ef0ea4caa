"""`stepsafe status --watch`, on a job that another process trains."""

import os
import pty
import subprocess

import pytest

from tests.deployments.steered import SteeredJob
from tests.support.command import COMMAND, invoke

pytestmark = pytest.mark.e2e


def read_until(terminal, words):
    shown = b""
    while words.encode() not in shown:
        shown += os.read(terminal, 1 << 16)
    return shown.decode(errors="replace")


def test_a_terminal_follows_the_job_to_its_end(tmp_path):
    job = SteeredJob(tmp_path, "watched", holds=[7])
    environment = {**os.environ, "CONTROL": str(job.control), "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen([COMMAND, "run", "--direct", job.file], env=environment, start_new_session=True) as training:
        job.reach(7, saved=5)
        ours, theirs = pty.openpty()
        command = [COMMAND, "status", job.url, "--watch"]
        with subprocess.Popen(command, stdout=theirs, env=environment, start_new_session=True) as watching:
            try:
                running = read_until(ours, "from step")
            finally:
                job.release(7)
            read_until(ours, "finished, step 20 of 20")
            assert (watching.wait(), training.wait()) == (0, 0)
    assert all(words in running for words in ["running, step 5 of 20", "loss: ", "█", "▁", "preemptions: 0"])

    in_a_pipe = invoke("status", job.url, "--watch").stdout
    assert all(words in in_a_pipe for words in ["finished, step 20 of 20", "goodput: ", "█"])
    assert invoke("status", job.url, "--watch", "--json").returncode == 2
