"""`resumable(many=True)` in a script of the user's own."""

import signal

import numpy as np
import pytest
import torch

import stepsafe
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from tests.support import tiny
from tests.support.command import invoke


def script(pipe):
    """Calls that share a generator, that repeat each other, and that have none."""
    torch.manual_seed(0)
    shared = torch.Generator().manual_seed(1)
    generators = [shared, shared, None, None, *(torch.Generator().manual_seed(2) for _ in range(2))]
    return [pipe(generator=each, num_inference_steps=3, output_type="np").images for each in generators]


def test_a_script_that_is_paused_again_and_again_ends_as_the_plain_one(tmp_path):
    pipe = tiny.ddpm()[0]
    for _ in range(3):
        with pytest.raises(stepsafe.Paused):
            script(stepsafe.resumable(pipe, tmp_path, many=True, max_steps=4))
        assert job_status(Job(tmp_path)).state == "paused"
    np.testing.assert_array_equal(script(stepsafe.resumable(pipe, tmp_path, many=True)), script(pipe))
    status = job_status(Job(tmp_path))
    assert (status.state, status.step, sum(each.steps_computed for each in status.attempts)) == ("finished", 15, 15)
    assert invoke("verify", tmp_path).returncode == 0
    with pytest.raises(stepsafe.JobChanged, match="many"):
        script(stepsafe.resumable(pipe, tmp_path))


@pytest.mark.parametrize("catching", [KeyboardInterrupt, stepsafe.Paused])
def test_ctrl_c_saves_and_passes_except_exception(catching, tmp_path):
    pipe = tiny.ddpm()[0]
    pipe.unet.register_forward_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))

    def careless_script():
        try:
            stepsafe.resumable(pipe, tmp_path)(num_inference_steps=3)
        except Exception:
            pytest.fail("the script would go on with its next prompt")

    with pytest.raises(catching) as caught:
        careless_script()
    assert caught.value.completed_steps == job_status(Job(tmp_path)).step == 1
