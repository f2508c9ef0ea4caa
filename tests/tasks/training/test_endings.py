"""Every way to leave a loop, and the devices and switches that a resume must notice."""

import contextlib
import re
import shlex
import signal
import threading

import pytest
import torch
from tqdm import tqdm

from stepsafe import Paused, Run, StepsafeError
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from tests.support.command import invoke


def relayed(steps):
    yield from steps


def with_a_bar(steps):
    tqdm.set_lock(threading.RLock())  # its own would be a semaphore, which needs a helper process
    return tqdm(steps, disable=True)


def train(url, fail_in=None, break_in=None, wrap=iter, hold=False):
    with Run(url, device="cpu", every_steps=1) as run:
        run.track(count=(count := torch.zeros(())))
        held = [run.steps(6)]
        with contextlib.suppress(MemoryError):
            for _ in wrap(held[0] if hold else held.pop()):
                count += 0.5
                if run.step + 1 == fail_in:
                    raise MemoryError
                count += 0.5
                with contextlib.suppress(KeyError):
                    raise KeyError("an error that the step deals with is no ending")
                if run.step + 1 == break_in:
                    break
    return float(count)


@pytest.mark.parametrize("wrap", [iter, enumerate, relayed, with_a_bar])
def test_a_break_finishes_the_job_and_a_caught_exception_does_not(tmp_path, caplog, wrap):
    assert train(tmp_path / "left", break_in=3, wrap=wrap) == train(tmp_path / "left") == 3
    train(tmp_path / "cut", fail_in=3, wrap=wrap)
    assert "cut is not finished: an exception left its loop in step 3" in caplog.text
    assert job_status(Job(tmp_path / "cut")).state == "failed"
    assert train(tmp_path / "cut") == 6


def test_an_exception_that_passes_a_finally_on_its_way_out_does_not_finish_the_job(url):
    with Run(url, device="cpu") as run, contextlib.suppress(MemoryError):
        run.track(count=(count := torch.zeros(())))
        for _ in run.steps(3):
            try:
                raise MemoryError
            finally:
                count += 1
    assert job_status(Job(url)).state == "failed"


@pytest.mark.parametrize("fail_in", [1, 3])
def test_an_exception_that_looks_like_a_break_names_the_command_that_goes_on(url, caplog, fail_in):
    train(url, fail_in=fail_in, hold=True)
    assert f"left in step {fail_in}" in caplog.text
    (command,) = re.findall("`stepsafe ([^`]+)`", caplog.text)
    assert invoke(*shlex.split(command), *["--yes"] * command.startswith("rm")).returncode == 0
    assert train(url) == 6


class Tripwire:
    armed = False

    def state_dict(self):
        if self.armed:
            self.armed = False
            signal.raise_signal(signal.SIGINT)
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("when", ["before a break", "in the final save", "in the budget's save"])
def test_a_signal_at_the_very_end_is_not_swallowed(url, when):
    def signalled():
        with Run(url, device="cpu", every_steps=100, max_steps=2 if "budget" in when else None) as run:
            run.track(tripwire=(tripwire := Tripwire()))
            for step in run.steps(3):
                if when == "before a break" and step.last:
                    signal.raise_signal(signal.SIGINT)
                    break
                tripwire.armed = "budget" in when and step.index == 1
            tripwire.armed = when == "in the final save"

    with pytest.raises(Paused) as pause:
        signalled()
    assert pause.value.reason == "signal"
    assert CheckpointStore(url).load().step == (2 if "budget" in when else 3)


def test_ctrl_c_after_a_break_acts_at_once(url):
    with Run(url, device="cpu") as run:
        run.track(count=torch.zeros(()))
        for _ in run.steps(3):
            break
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("updates", [0, 5])
def test_a_run_with_no_loop_says_that_it_protects_nothing(url, caplog, updates):
    with Run(url, device="cpu") as run:
        run.track(model=(model := torch.nn.Linear(1, 1)))
        for _ in range(updates):
            torch.optim.SGD(model.parameters()).step()
        assert caplog.text.count("protects nothing") == bool(updates)
    assert caplog.text.count("protects nothing") == 1


def take_a_step(url, total=9, **options):
    with contextlib.suppress(Paused), Run(url, max_steps=1, **options) as run:
        run.track(count=torch.zeros(()))
        list(run.steps(total))
    return run.step


def test_auto_never_moves_a_job_down_to_the_cpu(url, monkeypatch):
    with monkeypatch.context() as accelerated:
        accelerated.setattr("stepsafe.tasks.training.parallel.take_device", lambda _: torch.device("mps"))
        take_a_step(url, total=2)
    monkeypatch.setattr("stepsafe.tasks.training.parallel.take_device", lambda _: torch.device("cpu"))
    with pytest.raises(StepsafeError, match=r"ran on mps.*set the device to cpu") as refusal:
        take_a_step(url, total=2)
    assert refusal.value.retryable
    assert take_a_step(url, total=2, device="cpu") == 2


def test_a_changed_kernel_switch_is_named(url, caplog, monkeypatch):
    take_a_step(url, device="cpu")
    take_a_step(url, device="cpu")
    assert "changed" not in caplog.text
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    take_a_step(url, device="cpu")
    assert "cudnn.benchmark changed from False to True" in caplog.text
