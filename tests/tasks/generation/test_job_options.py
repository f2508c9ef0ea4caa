"""What a job file can name, each against the same thing done in plain diffusers."""

import functools
import http.server
import io
import threading
import wave

import av
import diffusers as d
import numpy as np
import peft
import pytest
import torch

from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.tasks.specs.job_file import load_job
from tests.support import tiny, tiny_media
from tests.support.command import ROOT, invoke
from tests.tasks.generation import builders
from tests.tasks.generation.jobs import Jobs
from tests.tasks.generation.test_jobs import generators, pause
from tests.tasks.replay.helpers import pixels
from tests.tasks.replay.test_pipelines import add_lora

pytestmark = pytest.mark.sweep


def check(jobs, pipe, plain_arguments=(), **fields):
    """Pause and resume a job of two items, and compare it with the plain call."""
    fields = {"prompts": ["a fox", "a wolf"], **fields}
    pause(jobs, 1, **fields)
    jobs.run(**fields)
    images = pipe(
        ["a fox", "a wolf"], num_inference_steps=4, generator=generators(0, 1), **dict(plain_arguments)
    ).images
    for index, image in enumerate(images):
        np.testing.assert_array_equal(pixels(jobs.outputs / f"{index:05d}.png"), np.asarray(image))


def test_scheduler_with_arguments(sd_jobs):
    pipe, _ = tiny.sd()
    pipe.scheduler = d.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config, use_karras_sigmas=True)
    check(sd_jobs, pipe, scheduler="dpmsolvermultistepscheduler", scheduler_arguments={"use_karras_sigmas": True})


def test_variant(sd_jobs):
    folder = sd_jobs.folder / "model"
    tiny.sd()[0].to(torch.float16).save_pretrained(folder, variant="fp16")
    pipe = d.DiffusionPipeline.from_pretrained(folder, variant="fp16", dtype=torch.bfloat16)
    check(sd_jobs, pipe, model="model", variant="fp16", dtype="bf16")


def test_a_dtype_for_each_component(tmp_path):
    tiny_media.wan_22()[0].save_pretrained(tmp_path / "model")
    arguments = {**tiny_media.WAN_CLIP, "max_sequence_length": 8}
    jobs = Jobs(tmp_path, model="model", prompts=["a fox"], arguments=arguments)
    jobs.run(dtype={"default": "bf16", "vae": "auto"})
    loaded = Job(jobs.path).records.get("fingerprint")
    assert (loaded["vae"]["dtype"], loaded["text_encoder"]["dtype"]) == (["torch.float32"], ["torch.bfloat16"])


def test_vae_tiling(sd_jobs):
    pipe, _ = tiny.sd()
    pipe.vae.enable_tiling()
    size = {"height": 24, "width": 24}
    check(sd_jobs, pipe, size, arguments=size, vae_tiling=True)


@pytest.mark.parametrize("offload", ["model", "group", "sequential"])
def test_offloading_may_change_between_runs(offload, ddpm_jobs):
    ddpm_jobs.run(name="undisturbed", count=2)
    pause(ddpm_jobs, 1, count=2)
    pause(ddpm_jobs, 1, count=2, resources={"offload": offload})
    ddpm_jobs.run(count=2, resources={"offload": offload})
    assert ddpm_jobs.files() == ddpm_jobs.files("undisturbed")


def test_lora(sd_jobs):
    trained, _ = tiny.sd()
    add_lora(trained)
    trained.save_lora_weights(sd_jobs.folder / "lora", peft.get_peft_model_state_dict(trained.unet))
    pipe, _ = tiny.sd()
    pipe.load_lora_weights(sd_jobs.folder / "lora", adapter_name="mine")
    pipe.set_adapters(["mine"], [3.0])
    check(sd_jobs, pipe, lora={"source": "lora/pytorch_lora_weights.safetensors", "scale": 3})
    sd_jobs.run(name="without")
    assert sd_jobs.files()["00000.png"] != sd_jobs.files("without")["00000.png"]


def test_a_lora_for_another_model_is_refused(sd_jobs):
    d.FluxPipeline.save_lora_weights(sd_jobs.folder / "lora", {"x.lora_A.weight": torch.ones(1, 1)})
    with pytest.raises(BadInput, match="LoRA for another model"):
        sd_jobs.run(lora="lora")


def test_inpainting_with_an_image_by_url_and_a_mask_by_path(sd_jobs):
    tiny.picture().save(sd_jobs.folder / "start.png")
    tiny.half_mask().convert("1").save(sd_jobs.folder / "mask.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=sd_jobs.folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        pipe, plain = tiny.sd_inpainting()
        del plain["prompt"]
        arguments = {**plain, "image": f"{url}/start.png", "mask_image": "mask.png"}
        try:
            check(sd_jobs, pipe, plain, pipeline="StableDiffusionInpaintPipeline", arguments=arguments)
            with pytest.raises(BadInput, match="404"):
                sd_jobs.run(name="other", arguments={"image": f"{url}/gone.png"})
        finally:
            server.shutdown()


def test_controlnet_from_a_function_in_a_file(sd_jobs):
    (sd_jobs.folder / "canny_pipeline.py").write_text(
        "from tests.support import tiny\n"
        "def build(device, dtype):\n"
        "    return tiny.sd_controlnet()[0].to(device, dtype)\n"
    )
    tiny.picture().save(sd_jobs.folder / "edges.png")
    fields = {"model": None, "pipeline": "canny_pipeline.py:build", "arguments": {"image": "edges.png"}}
    check(sd_jobs, tiny.sd_controlnet()[0], {"image": tiny.picture()}, **fields)


@pytest.mark.parametrize("name", ["ModularPipeline", "StableDiffusionXLModularPipeline"])
def test_a_modular_pipeline_by_class(name, sd_jobs):
    tiny.sdxl()[0].save_pretrained(sd_jobs.folder / "model")
    pipe = d.ModularPipeline.from_pretrained(str(sd_jobs.folder / "model"))
    pipe.load_components()
    with pytest.raises(BadInput, match='Did you mean "height"'):
        sd_jobs.run(model="model", pipeline=name, arguments={"hieght": 16})
    check(sd_jobs, lambda prompt, **more: pipe(prompt=prompt, **more), model="model", pipeline=name)


def resumed_file(folder, name, builder, **fields):
    jobs = Jobs(folder, pipeline=f"{builders.__name__}:{builder}", **fields)
    jobs.run(name="undisturbed")
    pause(jobs, 2)
    jobs.run()
    assert jobs.files() == jobs.files("undisturbed")
    return io.BytesIO(jobs.files()[name])


def test_video(tmp_path):
    arguments = {**tiny_media.WAN_CLIP, "max_sequence_length": 8}
    file = resumed_file(tmp_path, "00001.mp4", "wan", prompts=["a", "b"], batch_size=2, arguments=arguments, fps=12.5)
    plain = builders.wan()(["a", "b"], num_inference_steps=4, generator=generators(0, 1), **arguments).frames
    with av.open(file) as container:
        assert (container.streams.video[0].average_rate, len(container.streams.audio)) == (12.5, 0)
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]) / 255
    errors = [np.abs(frames - video).mean() for video in plain]
    assert errors[1] < min(0.05, errors[0])


def test_video_with_sound(tmp_path):
    arguments = {name: value for name, value in tiny_media.ltx2()[1].items() if name != "prompt"}
    file = resumed_file(tmp_path, "00000.mp4", "ltx2", prompts=["a fox"], arguments=arguments)
    with av.open(file) as container:
        video, audio = container.streams.video[0], container.streams.audio[0]
        assert (video.frames, video.average_rate, audio.rate, audio.channels) == (5, 10, 24000, 2)
        assert np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1).any()


def test_modular_video_with_sound(tmp_path):
    with av.open(resumed_file(tmp_path, "00000.mp4", "minimax", count=1)) as container:
        video, audio = container.streams.video[0], container.streams.audio[0]
        assert (video.frames, video.average_rate) == (124, 24)
        assert float(audio.duration * audio.time_base) == pytest.approx(124 / 24, abs=0.1)


def test_audio(tmp_path):
    file = resumed_file(tmp_path, "00000.wav", "audio", prompts=["rain"])
    plain = builders.audio()("rain", num_inference_steps=4, generator=generators(0)).audios[0]
    with wave.open(file) as sound:
        assert (sound.getframerate(), sound.getnchannels()) == (8000, 2)
        samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2").reshape(-1, 2).T / 32767
    np.testing.assert_allclose(samples, plain.clamp(-1, 1), atol=1 / 32767)


def test_the_newest_video_and_audio_latents_can_be_shown_and_exported(tmp_path):
    import safetensors.torch

    jobs = Jobs(tmp_path, pipeline=f"{builders.__name__}:minimax", count=1)
    pause(jobs, 2)
    shown = invoke("show", jobs.path)
    assert (shown.returncode, "audio_latents" in shown.stdout) == (0, True), shown.stderr
    exported = invoke("export", jobs.path, tmp_path / "step.safetensors")
    assert exported.returncode == 0, exported.stderr
    assert set(safetensors.torch.load_file(tmp_path / "step.safetensors")) == {"latents", "audio_latents"}


@pytest.mark.parametrize(("name", "kind"), [("flux", d.FluxPipeline), ("wan", d.WanPipeline)])
def test_the_full_size_examples_pass_arguments_that_exist(name, kind):
    from stepsafe.tasks.generation.arguments import Parameters

    spec = load_job(ROOT / "examples" / f"generate-{name}.yaml")
    Parameters.of(kind).check([*spec.arguments, "prompt"])
    assert invoke("plan", ROOT / "examples" / f"generate-{name}.yaml", "--json").json()["items"]
