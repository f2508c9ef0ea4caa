"""`stepsafe.resumable`: what it refuses, what it survives, and what it leaves behind."""

import inspect
import json
import os
import random
import signal
import subprocess
import sys
import threading
from types import MethodType

import diffusers as d
import numpy as np
import pytest
import torch

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends.files import Files
from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.tasks.progress import listening
from stepsafe.tasks.replay import calls
from tests.support import tiny, tiny_media
from tests.support.command import ROOT
from tests.support.processes import start, wait_until
from tests.tasks.replay.helpers import STEPS, assert_same, call, check_resumes_exactly, counting, pause
from tests.tasks.replay.test_pipelines import add_lora, with_cache


def resume(build, url, **options):
    """The output, and how many denoiser calls it took."""
    pipe, arguments = build()
    with counting(pipe) as calls:
        return call(stepsafe.resumable(pipe, url, **options), arguments), len(calls)


def flip_a_bit(folder, step, stream="main", kind="data"):
    (path,) = folder.glob(f"state-*/streams/{stream}/{kind}/*-{step:08d}-*")
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def test_on_every_store(any_url):
    check_resumes_exactly(tiny.ddpm, any_url)


def test_status_follows_the_call(tmp_path):
    pause(*tiny.ddpm(), tmp_path, steps=2)
    status = job_status(Job(tmp_path))
    assert (status.state, status.step, status.total_steps) == ("paused", 2, STEPS)
    resume(tiny.ddpm, tmp_path)
    resume(tiny.ddpm, tmp_path)
    status = job_status(Job(tmp_path))
    assert (status.state, status.step) == ("finished", STEPS)
    assert [attempt.resumed_from for attempt in status.attempts] == [0, 2]


def test_one_step_at_a_time_with_the_same_objects(tmp_path):
    pipe, arguments = tiny.sd()
    expected = call(pipe, arguments)
    generator = torch.Generator().manual_seed(7)
    for step in range(1, STEPS):
        assert pause(pipe, {**arguments, "generator": generator}, tmp_path, steps=1).completed_steps == step
    assert_same(call(stepsafe.resumable(pipe, tmp_path, max_steps=1), arguments, generator=generator), expected)


def test_the_newest_latents_can_be_read(tmp_path):
    pipe, arguments = tiny.sd()
    seen = []
    call(pipe, arguments, callback_on_step_end=lambda *args: seen.append(args[-1]["latents"]) or {})
    pause(pipe, arguments, tmp_path)
    assert torch.equal(CheckpointStore(tmp_path).load().state["latents"], seen[2])


def test_a_call_without_a_generator_resumes_its_own_noise(tmp_path):
    pipe, arguments = tiny.sd()
    torch.manual_seed(1)
    expected = call(pipe, arguments, generator=None)
    torch.manual_seed(1)
    pause(pipe, {**arguments, "generator": None}, tmp_path)
    torch.manual_seed(2)
    assert_same(call(stepsafe.resumable(pipe, tmp_path), arguments, generator=None), expected)


def test_a_denoiser_that_draws_random_numbers(tmp_path):
    def build():
        pipe, arguments = tiny.ddpm()
        pipe.unet.conv_out.register_forward_hook(
            lambda _module, _inputs, output: output + torch.rand(1) + random.random() + np.random.rand()
        )
        seed = 0 if not CheckpointStore(tmp_path).steps() else 99
        for seed_with in (torch.manual_seed, random.seed, np.random.seed):
            seed_with(seed)
        return pipe, arguments

    check_resumes_exactly(build, tmp_path)


def test_spellings_of_one_call_are_one_job(tmp_path):
    pipe, _ = tiny.sd()
    pause(pipe, {"prompt": "a fox"}, tmp_path)
    output = stepsafe.resumable(pipe, tmp_path)(
        "a fox", None, None, STEPS, guidance_scale=7.5, output_type="np", generator=torch.Generator().manual_seed(7)
    )
    assert_same([output.images], call(pipe, {"prompt": "a fox"}))


CHANGES = {
    "arguments.prompt": lambda pipe: {"prompt": "a wolf"},
    "arguments.generator": lambda pipe: {"generator": torch.Generator().manual_seed(8)},
    "arguments.image": lambda pipe: {"image": tiny.picture(1)},
    "unet.weights": lambda pipe: pipe.unet.conv_in.weight.data.add_(0.01),
    "vae.weights": lambda pipe: pipe.vae.decoder.conv_in.weight.data.add_(0.01),
    "unet.adapters": add_lora,
    "unet.switches": lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.2, 1.4),
    "unet.dtype": lambda pipe: pipe.to(torch.bfloat16),
    "scheduler.beta_end": lambda pipe: pipe.scheduler.register_to_config(beta_end=0.03),
}


@pytest.mark.parametrize("field", CHANGES)
def test_a_change_is_refused_by_name(field, tmp_path):
    pipe, arguments = tiny.sd_image_to_image()
    pause(pipe, arguments, tmp_path, steps=1)
    before = sorted(tmp_path.rglob("*"))
    changes = CHANGES[field](pipe)
    with pytest.raises(stepsafe.JobChanged, match=field):
        call(stepsafe.resumable(pipe, tmp_path), arguments, **(changes if isinstance(changes, dict) else {}))
    assert sorted(tmp_path.rglob("*")) == before


def test_a_model_loaded_from_disk_is_the_one_that_was_saved(tmp_path):
    pipe, arguments = tiny.sd()
    pause(pipe, arguments, tmp_path / "job")
    loaded = d.DiffusionPipeline.from_pretrained(tiny.save_sd(tmp_path / "model"))
    assert_same(call(stepsafe.resumable(loaded, tmp_path / "job"), arguments), call(pipe, arguments))


def test_other_inputs_to_the_loop_diverge(tmp_path):
    pipe, arguments = tiny.sd()
    pause(pipe, arguments, tmp_path)
    with pytest.raises(stepsafe.Diverged, match="in step 2, unet got another value for argument 0"):
        call(
            stepsafe.resumable(pipe, tmp_path),
            arguments,
            callback_on_step_end=lambda *args: {"latents": args[-1]["latents"] + 1e-5},
        )
    assert_same(resume(tiny.sd, tmp_path)[0], call(pipe, arguments))


@pytest.mark.parametrize("kind", ["data", "manifests"])
@pytest.mark.parametrize("step", [1, 2, 4])
def test_damage_cuts_the_journal(step, kind, tmp_path, caplog):
    pause(*tiny.ddpm(), tmp_path, steps=4, every_steps=1)
    flip_a_bit(tmp_path, step, kind=kind)
    output, calls = resume(tiny.ddpm, tmp_path)
    assert_same(output, call(*tiny.ddpm()))
    assert calls == STEPS - (step - 1)
    assert f"from step {step - 1}" in caplog.text
    assert resume(tiny.ddpm, tmp_path)[1] == 0


def test_a_missing_step_cuts_the_journal(tmp_path):
    pause(*tiny.ddpm(), tmp_path, steps=4, every_steps=1)
    next(tmp_path.glob("state-*/streams/main/manifests/*-step-2.json")).unlink()
    output, calls = resume(tiny.ddpm, tmp_path)
    assert_same(output, call(*tiny.ddpm()))
    assert calls == STEPS - 1


def test_damage_to_a_finished_call_is_mended(tmp_path):
    expected, _ = resume(tiny.ddpm, tmp_path, every_steps=1)
    flip_a_bit(tmp_path, 5)
    output, calls = resume(tiny.ddpm, tmp_path)
    assert_same(output, expected)
    assert (calls, resume(tiny.ddpm, tmp_path)[1]) == (2, 0)


@pytest.mark.parametrize(("stream", "step", "calls"), [("main-state", 5, 2), ("main", 5, 2), ("main", 2, 6)])
def test_damage_with_a_feature_cache(stream, step, calls, tmp_path):
    pause(*with_cache("taylorseer"), tmp_path, steps=5, every_steps=1)
    flip_a_bit(tmp_path, step, stream)
    output, computed = resume(lambda: with_cache("taylorseer"), tmp_path)
    assert_same(output, call(*with_cache("taylorseer")))
    assert computed == calls


def with_teacache(keep=lambda value: value, take=lambda kept: kept):
    """As the TeaCache patches do it: defaults on the class, state on the instance, and every other call skipped."""
    pipe, arguments = tiny.ddpm()

    def forward(self, sample, timestep):
        if self.count % 2 == 0:
            self.residual = keep(d.UNet2DModel.forward(self, sample, timestep).sample - sample)
        self.count = (self.count + 1) % STEPS
        return d.models.unets.unet_2d.UNet2DOutput(sample + take(self.residual))

    pipe.unet.__class__ = type("UNet2DModel", (d.UNet2DModel,), {"count": 0, "residual": None, "forward": forward})
    return pipe, arguments


def test_state_in_plain_attributes_is_saved(tmp_path):
    check_resumes_exactly(with_teacache, tmp_path)


def test_an_interrupted_pipeline_keeps_no_state(tmp_path):
    for build in (with_teacache, lambda: with_cache("first_block")):
        pipe, arguments = build()
        pause(pipe, arguments, tmp_path / type(pipe).__name__)
        assert_same(call(pipe, arguments), call(*build()))


def test_state_that_cannot_be_stored_is_computed_again(tmp_path, caplog):
    def build():
        return with_teacache(keep=lambda value: lambda: value, take=lambda kept: kept())

    pause(*build(), tmp_path)
    assert "unet keeps a function in residual" in caplog.text
    output, calls = resume(build, tmp_path)
    assert_same(output, call(*build()))
    assert calls == STEPS


def test_state_outside_the_model_is_reported(tmp_path, caplog):
    pipe, arguments = tiny.ddpm()
    memory = {"count": 0}

    def forward(self, *args):
        memory["count"] += 1
        return d.UNet2DModel.forward(self, *args)

    pipe.unet.forward = MethodType(forward, pipe.unet)
    pause(pipe, arguments, tmp_path)
    assert caplog.text.count('changes "memory"') == 1
    assert memory == {"count": 3}


class Unusual(d.DiffusionPipeline):
    """A user's own loop, with a denoiser that goes by another name and is called through `forward`."""

    def __init__(self, painter, scheduler):
        super().__init__()
        self.register_modules(painter=painter, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, num_inference_steps, generator, output_type, cache=False, boxed=False, by_hand=False):
        image, memory = torch.randn(1, 3, 8, 8, generator=generator), [] if cache else None
        self.scheduler.set_timesteps(num_inference_steps)
        for timestep in self.scheduler.timesteps:
            noise = self.painter.forward(image, timestep, memory, boxed)
            noise = noise() if boxed else noise
            image = image - 0.1 * noise if by_hand else self.scheduler.step(noise, timestep, image).prev_sample
        return d.ImagePipelineOutput(image.numpy())


class Painter(d.ModelMixin):
    def __init__(self):
        super().__init__()
        self.unet = tiny.unet_2d()

    def forward(self, image, timestep, memory, boxed):
        noise = self.unet(image, timestep).sample
        if memory == []:
            memory.append(noise)
        noise = noise + memory[0] if memory else noise
        return (lambda: noise) if boxed else noise


def resume_unusual(url, **arguments):
    build = tiny.builder(lambda: (Unusual(Painter(), d.DDIMScheduler()), arguments))
    pause(*build(), url, denoisers=["painter"])
    pipe, calls = build()[0], []
    pipe.painter.unet.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same(call(stepsafe.resumable(pipe, url, denoisers=["painter"]), arguments), call(*build()))
    return len(calls)


def test_a_denoiser_with_another_name(tmp_path):
    with pytest.raises(BadInput, match=r"none of its models \(painter\)"):
        stepsafe.resumable(Unusual(Painter(), d.DDIMScheduler()), tmp_path)
    assert resume_unusual(tmp_path) == 3


def test_a_call_that_fills_a_cache_argument_runs_again(tmp_path, caplog):
    assert resume_unusual(tmp_path, cache=True) == 4
    assert "it changes its argument 2" in caplog.text


def test_a_call_whose_output_cannot_be_stored_runs_again(tmp_path, caplog):
    assert resume_unusual(tmp_path, boxed=True) == STEPS
    assert "it returns a function" in caplog.text


def test_a_loop_with_no_scheduler_step_says_so(tmp_path, caplog):
    pipe = Unusual(Painter(), d.DDIMScheduler())
    assert_same(
        call(stepsafe.resumable(pipe, tmp_path, denoisers="painter"), {"by_hand": True}), call(pipe, {"by_hand": True})
    )
    assert "NO CHECKPOINTS" in caplog.text


def test_no_patch_is_left(tmp_path):
    pipe, arguments = tiny.sd()
    call(pipe, arguments)
    parts = (pipe.unet, pipe.vae, pipe.scheduler)
    before = [set(vars(part)) for part in parts]
    signatures = []
    spy = {"callback_on_step_end": lambda pipe, *_: signatures.append(inspect.signature(pipe.scheduler.step)) or {}}
    pause(pipe, {**arguments, **spy}, tmp_path)
    assert [set(vars(part)) for part in parts] == before
    assert signatures[0] == inspect.signature(pipe.scheduler.step)


def test_every_step_is_durable_before_decoding(tmp_path):
    pipe, arguments = tiny.sd()
    at_decoding = []
    pipe.vae.decoder.register_forward_pre_hook(lambda *_: at_decoding.extend(CheckpointStore(tmp_path).steps()))
    call(stepsafe.resumable(pipe, tmp_path, every_steps=4), arguments)
    assert at_decoding == [4, 6]


def test_an_error_saves_the_steps_before_it(tmp_path):
    def fail(_pipe, index, *_):
        return {} if index < 2 else 1 / 0

    pipe, arguments = tiny.sd()
    with pytest.raises(ZeroDivisionError):
        call(stepsafe.resumable(pipe, tmp_path, every_steps=10), arguments, callback_on_step_end=fail)
    output, calls = resume(tiny.sd, tmp_path)
    assert_same(output, call(pipe, arguments))
    assert calls == 3


def test_a_manifest_does_not_grow_with_the_steps(tmp_path):
    pipe, arguments = tiny.ddpm()
    pause(pipe, {**arguments, "num_inference_steps": 50}, tmp_path, steps=40)
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob("state-*/streams/main/manifests/*.json"))]
    assert sizes[-1] < sizes[1] + 16


def move_elsewhere(monkeypatch):
    here = calls.environment_of
    monkeypatch.setattr(calls, "environment_of", lambda device: {**here(device), "device": "another GPU"})


def nudged(amount):
    def build():
        pipe, arguments = tiny.sd()
        return pipe, {
            **arguments,
            "callback_on_step_end": lambda *args: {"latents": args[-1]["latents"] * (1 + amount)},
        }

    return build


def test_rounding_on_another_device_is_accepted_and_marked(tmp_path, monkeypatch, caplog):
    pause(*tiny.sd(), tmp_path)
    move_elsewhere(monkeypatch)
    with pytest.raises(stepsafe.Diverged, match="is another GPU"):
        resume(nudged(0.1), tmp_path)
    output, calls = resume(nudged(1e-6), tmp_path)
    np.testing.assert_allclose(output[0], call(*tiny.sd())[0], atol=1e-3)
    assert calls == 3
    assert "inexact" in caplog.text
    assert CheckpointStore(tmp_path).load().metadata["inexact"]


BUILDERS = {
    "sd": tiny.sd,
    "ltx2": tiny_media.ltx2,
    "minimax": tiny_media.modular_minimax_h3,
    "cached": lambda: with_cache("faster"),
}


def call_until_signalled(name, url, number):
    """Signals itself as step 4 begins, once step 3 is durable."""
    pipe, arguments = BUILDERS[name]()
    denoiser = getattr(pipe, "transformer", None) or pipe.unet
    progress = []

    def strike(*_):
        if progress and progress[-1].step == 3:
            for stream in Job(url).streams():
                wait_until(lambda stream=stream: 3 in CheckpointStore(url, stream=stream).steps())
            os.kill(os.getpid(), number)

    denoiser.register_forward_pre_hook(strike)
    with listening(progress.append):
        call(stepsafe.resumable(pipe, url, every_steps=1), arguments)


def resume_all(folder):
    computed = {}
    for name, build in BUILDERS.items():
        output, calls = resume(build, f"{folder}/{name}")
        pipe, arguments = build()
        with counting(pipe) as plain_calls:
            assert_same(output, call(pipe, arguments))
        computed[name] = calls / len(plain_calls)
    print(json.dumps(computed))


@pytest.mark.e2e
def test_sigkill_then_a_fresh_interpreter(tmp_path):
    for name in BUILDERS:
        assert start(call_until_signalled, name, str(tmp_path / name), signal.SIGKILL).wait() == -signal.SIGKILL
    script = f"from tests.tasks.replay.test_resumable import resume_all; resume_all({str(tmp_path)!r})"
    fresh = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert fresh.returncode == 0, fresh.stderr
    # MiniMax-H3 makes five steps when asked for six.
    assert json.loads(fresh.stdout) == {"sd": 0.5, "ltx2": 0.5, "minimax": 0.4, "cached": 0.5}


@pytest.mark.e2e
def test_sigterm_saves_the_step_in_progress(tmp_path):
    with pytest.raises(stepsafe.Paused) as paused:
        start(call_until_signalled, "sd", str(tmp_path), signal.SIGTERM).result()
    assert (paused.value.completed_steps, paused.value.exit_status) == (4, 75)
    assert CheckpointStore(tmp_path).steps() == [1, 2, 3, 4]


def call_and_interrupt_the_decoder(url):
    pipe, arguments = tiny.sd()
    pipe.vae.decoder.register_forward_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGINT))
    call(stepsafe.resumable(pipe, url), arguments)


@pytest.mark.e2e
def test_a_signal_after_the_last_step_is_not_swallowed(tmp_path):
    with pytest.raises(stepsafe.Paused):
        start(call_and_interrupt_the_decoder, str(tmp_path)).result()
    assert resume(tiny.sd, tmp_path)[1] == 0


@pytest.mark.parametrize("build", [tiny.ddpm, lambda: with_cache("taylorseer")], ids=["plain", "with a model state"])
def test_by_default_no_step_waits_for_the_store(build, tmp_path, monkeypatch):
    """The first save lands only once the last step has begun."""
    (pipe, arguments), last_step, write = build(), threading.Event(), Files.write
    expected = call(pipe, arguments)
    monkeypatch.setattr(Files, "write", lambda *given: last_step.wait(60) and write(*given))
    with listening(lambda progress: progress.step == STEPS - 1 and last_step.set()):
        assert_same(resume(build, tmp_path)[0], expected)
    assert CheckpointStore(tmp_path).steps() in ([1, STEPS], [1, STEPS - 1, STEPS])
    output, calls = resume(build, tmp_path)
    assert_same(output, expected)
    assert calls == 0
