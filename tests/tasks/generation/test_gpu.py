"""Generation on a CUDA device. A CPU can only stand in for these."""

import warnings

import diffusers as d
import pytest
import torch

import stepsafe
from stepsafe.storage.errors import JobFailed
from stepsafe.tasks.replay.overflow import OverflowCheck
from tests.support import tiny
from tests.tasks.generation import builders
from tests.tasks.generation.jobs import Jobs
from tests.tasks.generation.test_jobs import pause as pause_job
from tests.tasks.replay.helpers import call, pause

pytestmark = pytest.mark.gpu

QUANTIZATIONS = {
    "bitsandbytes_8bit": {"load_in_8bit": True},
    "bitsandbytes_4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "torchao": {"quant_type": "Int8WeightOnlyConfig"},
}


@pytest.mark.parametrize("backend", QUANTIZATIONS)
def test_a_quantized_models_second_batch_is_the_same_in_a_fresh_child(backend, sd_jobs):
    fields = {"quantization": {"backend": backend, "arguments": QUANTIZATIONS[backend]}}
    sd_jobs.run(name="undisturbed", **fields)
    pause_job(sd_jobs, 2, **fields)
    pause_job(sd_jobs, 2, **fields)
    sd_jobs.run(**fields)
    assert sd_jobs.files() == sd_jobs.files("undisturbed")


def test_model_offloading_clears_the_device_after_a_pause_and_during_replay(tmp_path):
    pipe, arguments = tiny.sd()
    pipe.enable_model_cpu_offload()

    def on_device():
        return [name for name in ("text_encoder", "unet", "vae") if getattr(pipe, name).device.type == "cuda"]

    pause(pipe, arguments, tmp_path)
    assert on_device() == []
    at_decoding = []
    pipe.vae.decoder.register_forward_pre_hook(lambda *_: at_decoding.append(on_device()))
    for _ in ("the resume", "a call that is all replay"):
        call(stepsafe.resumable(pipe, tmp_path), arguments)
    assert at_decoding == [["vae"], ["vae"]]


def test_the_automatic_float16_is_not_committed_when_it_overflows(tmp_path, monkeypatch):
    monkeypatch.setenv("OVERFLOW", "vae")
    builders.overflowing().save_pretrained(tmp_path / "model")
    jobs = Jobs(tmp_path, model="model", prompts=["a fox"])
    with pytest.raises(JobFailed, match=r"vae decoded .* Set dtype to bfloat16 or float32"):
        jobs.run()
    jobs.run(dtype="float32")


def test_the_overflow_check_does_not_wait_for_the_device_in_a_healthy_step():
    check, latents = OverflowCheck(pytest.fail), torch.ones(4, device="cuda")
    copied = latents.cpu()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        check.denoised("unet", 1, [latents], copied)
        check.stepped(latents)
        check.decoded("vae", d.ImagePipelineOutput(latents))
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_job_whose_gpu_has_vanished_fails(ddpm_jobs, monkeypatch):
    pause_job(ddpm_jobs, 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(JobFailed, match="ran on cuda"):
        ddpm_jobs.run()
