"""A generation job from its spec to its files: resuming, extending, refusing and repairing."""

import hashlib
import logging
import re
import shutil
from unittest import mock

import diffusers as d
import numpy as np
import pytest
import torch
from PIL import Image
from pydantic import ValidationError

from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends.files import Files
from stepsafe.storage.errors import BadInput, JobChanged, JobFailed, Paused, StoreError
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.tasks.generation import child
from stepsafe.tasks.generation.loading import locate
from stepsafe.tasks.generation.preview import plan_generation
from stepsafe.tasks.progress import listening
from tests.support import tiny
from tests.support.command import invoke
from tests.tasks.generation.jobs import Jobs
from tests.tasks.replay.helpers import pixels
from tests.tasks.replay.test_resumable import move_elsewhere


def generators(*seeds):
    return [torch.Generator("cpu").manual_seed(seed) for seed in seeds]


def status(jobs):
    return job_status(Job(jobs.path))


def steps_computed(jobs):
    return [attempt.steps_computed for attempt in status(jobs).attempts]


def pause(jobs, steps, /, **fields):
    with pytest.raises(Paused) as paused:
        jobs.run(budget={"max_steps": steps}, **fields)
    return paused.value


def everything(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_outputs_are_the_plain_calls(sd_jobs, sd_model):
    prompts = ["a fox", {"prompt": "ein Bär 🐻", "seed": 99}, "an owl"]
    outcome = sd_jobs.run(prompts=prompts, seed=10, arguments={"guidance_scale": 3, "negative_prompt": "blur"})
    pipe = d.DiffusionPipeline.from_pretrained(sd_model)
    common = {"num_inference_steps": 4, "guidance_scale": 3}
    expected = [
        *pipe(["a fox", "ein Bär 🐻"], negative_prompt=["blur"] * 2, generator=generators(10, 99), **common).images,
        *pipe(["an owl"], negative_prompt=["blur"], generator=generators(12), **common).images,
    ]
    rows = sd_jobs.index()
    assert [(row["file"], row["seed"]) for row in rows] == [("00000.png", 10), ("00001.png", 99), ("00002.png", 12)]
    for row, image in zip(rows, expected, strict=True):
        path = sd_jobs.outputs / row["file"]
        np.testing.assert_array_equal(pixels(path), np.asarray(image))
        assert Image.open(path).text == {"prompt": row["prompt"], "negative_prompt": "blur", "seed": str(row["seed"])}
        assert row["hash"] == f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
    assert Image.open(sd_jobs.path / outcome.pictures[0]).width > 2 * 16
    assert sd_jobs.calls.count("load") == 1
    assert (status(sd_jobs).state, status(sd_jobs).step) == ("finished", 8)
    assert invoke("verify", sd_jobs.path).returncode == 0


def test_a_budget_stops_at_a_durable_step_and_the_bytes_are_the_same(ddpm_jobs, caplog):
    caplog.set_level(logging.INFO)
    ddpm_jobs.run(name="undisturbed")
    assert pause(ddpm_jobs, 6).completed_steps == 6
    assert (status(ddpm_jobs).state, status(ddpm_jobs).total_steps) == ("paused", 12)
    assert len(ddpm_jobs.index()) == 2
    assert pause(ddpm_jobs, 2).completed_steps == 8
    assert "batch 2 of 3: resuming at step 2 of 4" in caplog.text
    ddpm_jobs.run()
    assert steps_computed(ddpm_jobs) == [6, 2, 4]
    assert ddpm_jobs.files() == ddpm_jobs.files("undisturbed")


def test_on_s3_from_a_model_on_s3(ddpm_jobs, ddpm_model, s3_url, monkeypatch):
    import fsspec
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(ddpm_jobs.folder / "cache"))
    fsspec.filesystem("s3", skip_instance_cache=True).put(ddpm_model, f"{s3_url}/model", recursive=True)
    remote = {"store": s3_url, "model": f"{s3_url}/model", "count": 2}
    pause(ddpm_jobs, 2, **remote)
    ddpm_jobs.run(**remote)
    ddpm_jobs.run(count=2)
    for name, data in ddpm_jobs.files().items():
        assert Job(f"{s3_url}/job").files.read(f"outputs/{name}") == data


def test_the_total_follows_the_real_number_of_steps(sd_jobs):
    pause(sd_jobs, 1, scheduler="HeunDiscreteScheduler")
    assert status(sd_jobs).total_steps == 2 * 7


def test_a_finished_job_starts_no_child_and_mends_its_index(ddpm_jobs):
    ddpm_jobs.run()
    files, sheet = ddpm_jobs.files(), ddpm_jobs.path / "samples" / "contact-sheet.png"
    sheet_bytes = sheet.read_bytes()
    (ddpm_jobs.outputs / "metadata.jsonl").unlink()
    (ddpm_jobs.outputs / "index.jsonl").write_bytes(files["index.jsonl"].replace(b'"seed": 2', b'"seed": 7') + b"{")
    sheet.unlink()
    assert "finished already" in ddpm_jobs.run().message
    assert ddpm_jobs.calls == []
    assert (ddpm_jobs.files(), sheet.read_bytes()) == (files, sheet_bytes)
    assert len(status(ddpm_jobs).attempts) == 1


def test_a_resume_makes_no_request_for_each_finished_item(ddpm_jobs):
    def requests_to_resume(count):
        ddpm_jobs.run(name=f"job-{count}", count=count, steps=1)
        with mock.patch.object(Files, "_request", autospec=True, side_effect=Files._request) as request:
            ddpm_jobs.run(name=f"job-{count}", count=count, steps=1)
        return request.call_count

    assert requests_to_resume(2) == requests_to_resume(20) > 0


def test_a_hub_models_commit_is_pinned_and_stands_for_its_weights(tmp_path):
    jobs = Jobs(tmp_path, model="google/ddpm-cifar10-32", count=1, steps=2)
    pause(jobs, 1)
    job = Job(jobs.path)
    assert re.fullmatch("[0-9a-f]{40}", commit := job.require().resolved["revision"])
    assert "weights" not in job.records.get("fingerprint")["unet"]
    assert locate(jobs.spec(revision="a-branch-that-has-moved"), job.require().resolved).commit == commit


@pytest.mark.parametrize("dies_in", ["stepsafe.storage.store.Writer.forget_earlier", f"{child.__name__}.mark_done"])
def test_a_death_after_the_outputs_were_committed_costs_no_step(dies_in, ddpm_jobs, monkeypatch):
    def die(*_):
        raise RuntimeError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(dies_in, die)
        with pytest.raises(JobFailed):
            ddpm_jobs.run(count=2)
    ddpm_jobs.run(count=2)
    assert sum(steps_computed(ddpm_jobs)) == 4
    assert len(CheckpointStore(ddpm_jobs.path, stream="batch-00000").history()) == 1
    assert invoke("verify", ddpm_jobs.path).returncode == 0


@pytest.mark.parametrize(("keep_steps", "kept"), [(False, [4]), (True, [1, 2, 3, 4])])
def test_which_steps_outlive_the_job(keep_steps, kept, ddpm_jobs):
    ddpm_jobs.run(count=2, keep_steps=keep_steps)
    store = CheckpointStore(ddpm_jobs.path, stream="batch-00000")
    assert store.steps() == kept
    assert all(store.load(step).state["latents"].shape == (2, 3, 8, 8) for step in kept)


def test_appended_rows_start_new_batches(sd_jobs):
    prompts = sd_jobs.folder / "prompts.txt"
    prompts.write_text("a fox\na wolf\nan owl\n")
    sd_jobs.run(prompts="prompts.txt")
    before = sd_jobs.files()
    prompts.write_text("a fox\na wolf\nan owl\na hare\na deer\n")
    planned = plan_generation(sd_jobs.spec(prompts="prompts.txt"))["items"]
    assert [(item["batch"], item["done"]) for item in planned] == [(0, 1), (0, 1), (1, 1), (2, 0), (2, 0)]
    sd_jobs.run(prompts="prompts.txt")
    assert steps_computed(sd_jobs) == [8, 4]
    assert [row["batch"] for row in sd_jobs.index()] == [0, 0, 1, 2, 2]
    assert all(sd_jobs.files()[name] == before[name] for name in ("00000.png", "00001.png", "00002.png"))


def test_rows_with_different_arguments_never_share_a_batch(sd_jobs):
    rows = [{"guidance_scale": 2}, {}, {"guidance_scale": 2.0}, {"steps": 2}, {"negative_prompt": "x"}, {"seed": 5}, {}]
    planned = plan_generation(sd_jobs.spec(prompts=[{"prompt": "a fox", **row} for row in rows]))["items"]
    assert [item["batch"] for item in planned] == [0, 1, 0, 2, 3, 1, 4]


CHANGES = {
    'item 2, prompt: was "an owl", now "a bat"': {"prompts": ["a fox", "a wolf", "a bat"]},
    "count of items: was 3, now 2": {"prompts": ["a fox", "a wolf"]},
    "seed: was 0, now 1": {"seed": 1},
    "model: was": {"model": "someone/else"},
    "batch_size: was 2, now 1": {"batch_size": 1},
    "vae_tiling: false": {"vae_tiling": True},
}


def test_changes_are_refused_and_leave_the_job_untouched(sd_jobs):
    pause(sd_jobs, 5)
    before = everything(sd_jobs.path)
    for message, fields in CHANGES.items():
        with pytest.raises(JobChanged, match=message):
            sd_jobs.run(**fields)
        assert sd_jobs.calls == []
    assert everything(sd_jobs.path) == before


def test_changed_weights_are_refused(ddpm_jobs, ddpm_model):
    model = shutil.copytree(ddpm_model, ddpm_jobs.folder / "model")
    pause(ddpm_jobs, 1, model="model")
    before = everything(ddpm_jobs.path)
    pipe, _ = tiny.ddpm()
    pipe.unet.conv_out.bias.data += 1
    pipe.save_pretrained(model)
    with pytest.raises(JobChanged, match="other weights, settings or input files for unet"):
        ddpm_jobs.run(model="model")
    assert everything(ddpm_jobs.path) == before


REFUSED_BY_THE_SPEC = {
    'Did you mean "DDIMScheduler"': {"scheduler": "DDIMSchedular"},
    'Did you mean "FluxPipeline"': {"pipeline": "FluxPipline"},
    "either prompts or count": {"count": 2},
    "model is missing": {"model": None},
    "write steps at the top": {"arguments": {"num_inference_steps": 3}},
    "name a .txt": {"prompts": "a fox"},
    "entry 2: the seed": {"prompts": ["a fox", {"prompt": "a wolf", "seed": -1}]},
    "entry 1: the prompt is empty": {"prompts": [None]},
    "is not a dtype": {"dtype": {"vae": "float12"}},
    "device or devices": {"resources": {"device": "cpu", "devices": 2}},
}


@pytest.mark.parametrize("message", REFUSED_BY_THE_SPEC)
def test_a_bad_spec(message, sd_jobs):
    with pytest.raises(ValidationError, match=message):
        sd_jobs.spec(**REFUSED_BY_THE_SPEC[message])


REFUSED_BEFORE_LOADING = {
    'no argument "guidance". Did you mean "guidance_scale"': {"arguments": {"guidance": 3}},
    "start its heading with #": {"prompts": [{"prompt": "a fox", "owner": "me"}]},
    "needs prompt": {"prompts": None, "count": 1},
    'no argument "karras"': {"scheduler_arguments": {"karras": True}},
    "nowhere does not exist": {"model": "./nowhere"},
    "has no model_index.json": {"model": "./"},
    "is neither a folder nor on the Hub": {"model": "not a/model/id"},
    "revision is for models on the Hub": {"revision": "main"},
    "missing.png does not exist": {"arguments": {"image": "missing.png"}},
    "missing.txt does not exist": {"prompts": "missing.txt"},
    "missing.safetensors does not exist": {"lora": "./missing.safetensors"},
    'dtype names "transformer"': {"dtype": {"transformer": "bf16"}},
    'no quantization backend "none"': {"quantization": {"backend": "none", "arguments": {"bits": 4}}},
    'Did you mean "load_in_4bit"': {"quantization": {"backend": "bitsandbytes_4bit", "arguments": {"load_4bit": True}}},
    "PyTorch finds only": {"resources": {"device": "cuda:63"}},
}


@pytest.mark.parametrize("message", REFUSED_BEFORE_LOADING)
def test_bad_input_is_refused_before_the_job_exists(message, sd_jobs):
    with pytest.raises(BadInput, match=message):
        sd_jobs.run(retries=3, **REFUSED_BEFORE_LOADING[message])
    assert "load" not in sd_jobs.calls
    assert sd_jobs.calls.count("check_job") <= 1
    assert not sd_jobs.path.exists()


def test_prompts_for_a_model_that_takes_none(ddpm_jobs):
    with pytest.raises(BadInput, match="DDPMPipeline takes no prompts"):
        ddpm_jobs.run(count=None, prompts=["a fox"])


def test_a_store_that_cannot_be_written(ddpm_jobs):
    (ddpm_jobs.folder / "runs").write_text("a file")
    with pytest.raises(StoreError, match="A file is where a folder should be"):
        ddpm_jobs.run(retries=3)
    assert ddpm_jobs.calls == []


def test_a_job_whose_model_would_not_load_can_be_corrected(ddpm_jobs):
    with pytest.raises(BadInput, match="Cannot load"):
        ddpm_jobs.run(variant="fp16")
    ddpm_jobs.run()
    assert len(ddpm_jobs.index()) == 5


def test_bad_items_fail_alone_and_can_be_corrected(sd_jobs):
    def rows(height):
        return ["a fox", {"prompt": "a wolf", "image": "late.png"}, {"prompt": "an owl", "strength": height}, "a hare"]

    tiny.picture().save(sd_jobs.folder / "start.png")
    fields = {"pipeline": "StableDiffusionImg2ImgPipeline", "arguments": {"image": "start.png", "strength": 1}}
    with pytest.raises(JobFailed) as failure:
        sd_jobs.run(prompts=rows(7), retries=3, **fields)
    lines = str(failure.value).splitlines()
    assert lines[0].startswith("2 of 4 items")
    assert lines[1].startswith(f"  item 1: {sd_jobs.folder}/late.png does not exist")
    assert lines[2].startswith("  item 2: ValueError: The value of strength")
    assert sd_jobs.calls.count("generate_batch") == 3
    assert ([row["index"] for row in sd_jobs.index()], status(sd_jobs).state) == ([0, 3], "failed")
    tiny.picture(1).save(sd_jobs.folder / "late.png")
    sd_jobs.run(prompts=rows(0.5), **fields)
    assert (steps_computed(sd_jobs), status(sd_jobs).state) == ([4, 4 + 2], "finished")
    assert [row["index"] for row in sd_jobs.index()] == [0, 1, 2, 3]


@pytest.fixture
def troubled(tmp_path):
    return Jobs(tmp_path, pipeline="tests.tasks.generation.builders:troubled", prompts=["a fox"])


def test_out_of_memory_says_what_to_change_and_the_change_keeps_the_steps(troubled, monkeypatch):
    monkeypatch.setenv("TROUBLE", "loading")
    with pytest.raises(JobFailed, match=r"Out of memory while loading the model: set resources\.offload: model"):
        troubled.run(retries=3)
    monkeypatch.setenv("TROUBLE", "memory")
    with pytest.raises(JobFailed, match=r"Out of memory while decoding\. To go on from step 4, set vae_tiling: true"):
        troubled.run(retries=3)
    troubled.run(vae_tiling=True)
    assert steps_computed(troubled) == [0, 4, 0]


def test_a_device_error_is_retried_in_a_fresh_child(troubled, monkeypatch):
    monkeypatch.setenv("TROUBLE", "once")
    troubled.run()
    assert steps_computed(troubled) == [4, 0]


@pytest.mark.parametrize(("policy", "steps", "inexact"), [("continue", [2, 2], True), ("redo", [2, 4], None)])
def test_a_move_to_another_device(policy, steps, inexact, ddpm_jobs, monkeypatch, caplog):
    pause(ddpm_jobs, 2, count=1)
    move_elsewhere(monkeypatch)
    ddpm_jobs.run(count=1, on_new_device=policy)
    assert (steps_computed(ddpm_jobs), ddpm_jobs.index()[0].get("inexact")) == (steps, inexact)
    assert "is another GPU" in caplog.text


def test_a_batch_that_diverges_is_done_again(sd_jobs, caplog):
    fields = {"pipeline": "StableDiffusionImg2ImgPipeline", "prompts": [{"prompt": "a fox", "image": "start.png"}]}
    tiny.picture().save(sd_jobs.folder / "start.png")
    pause(sd_jobs, 2, **fields)
    tiny.picture(1).save(sd_jobs.folder / "start.png")
    sd_jobs.run(**fields)
    sd_jobs.run(name="undisturbed", **fields)
    assert "Computing this batch again" in caplog.text
    assert sd_jobs.files() == sd_jobs.files("undisturbed")


def test_the_keys_for_staying_alive_may_change_and_an_outage_in_mid_batch_is_waited_out(ddpm_jobs, s3_url, proxy):
    ddpm_jobs.run(name="whole")
    with pytest.raises(Paused):
        ddpm_jobs.run(store=s3_url, budget={"max_steps": 1})
    heard = []
    # Refused until the batch's last step has been computed.
    proxy.fault = lambda method, path: 503 if "batch-00001/data/" in path and 8 not in heard else None
    with listening(lambda progress: heard.append(progress.step)):
        ddpm_jobs.run(store=s3_url, stall_timeout="1h", grace=5, store_patience="2h")
    assert Job(f"{s3_url}/job").files.read("outputs/00002.png") == ddpm_jobs.files("whole")["00002.png"]
