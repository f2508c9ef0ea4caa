"""The CUDA paths. These need torch and a GPU, but neither Prefect nor diffusers."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.tasks.process.child_process import through_torchrun
from stepsafe.tasks.rng import capture_generators, restore_generators
from tests.support.command import ROOT
from tests.tasks.training.loops import result


def on_device(url, device, width=64, **options):
    """Returns the device's peak memory while restoring, and what it holds afterwards."""
    memory = None
    with contextlib.suppress(stepsafe.Paused), stepsafe.Run(url, device=device, deterministic=True, **options) as run:
        model = run.parallelize(nn.Sequential(nn.Linear(width, width), nn.Dropout(), nn.Linear(width, width)))
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device)
        private = torch.Generator(run.device).manual_seed(run.rank)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        run.track(model=model, optimizer=optimizer, scaler=scaler, private=private)
        if device == "cuda":
            memory = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        for _ in run.steps(4):
            inputs = torch.randn(4, width, device=run.device) + torch.rand(1, generator=private, device=run.device)
            with torch.autocast(device, torch.float16):
                loss = model(inputs).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.log(loss=loss)
    return memory


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mixed_precision_resume_is_exact(tmp_path, device):
    on_device(tmp_path / "whole", device)
    for _ in range(4):
        on_device(tmp_path / "cut", device, max_steps=1)
    assert result(tmp_path / "cut") == result(tmp_path / "whole")


@pytest.mark.gpu
def test_every_devices_generator_goes_through_a_checkpoint(url):
    def draws():
        return [torch.rand(1, device=f"cuda:{index}").item() for index in range(torch.cuda.device_count())]

    draws()
    with CheckpointStore(url).writer() as writer:
        writer.save(0, capture_generators())
    expected = draws()
    restore_generators(CheckpointStore(url).load().state)
    assert draws() == expected


@pytest.mark.gpu
def test_restoring_makes_no_second_copy_on_the_device(url):
    on_device(url, "cuda", width=4096, max_steps=3)
    peak, held = on_device(url, "cuda", width=4096)
    assert peak - held < 4096 * 4096  # a quarter of one weight


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_resume_exactly(tmp_path, strategy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    launch = through_torchrun(2)
    for name, steps in [("whole", 4), ("cut", 2), ("cut", 2)]:
        call = f"on_device({str(tmp_path / name)!r}, 'cuda', strategy={strategy!r}, max_steps={steps})"
        command = [*launch["launcher"], sys.executable, "-c", f"from {__name__} import *; {call}"]
        subprocess.run(command, cwd=ROOT, env=os.environ | launch["environment"], check=True)
    assert result(tmp_path / "cut") == result(tmp_path / "whole")
