"""Each output is stored once: what that costs, and how damage is found and mended."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from stepsafe.storage import CheckpointStore
from tests.support.command import invoke
from tests.tasks.generation import builders
from tests.tasks.generation.jobs import Jobs
from tests.tasks.generation.test_jobs import steps_computed
from tests.tasks.generation.test_stored_job import FIELDS


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def copies_of(path, jobs):
    return [each for each in jobs.path.rglob("*") if each.is_file() and path.read_bytes() in each.read_bytes()]


@pytest.mark.parametrize("has_streams", [True, False])
def test_verify_finds_a_damaged_output_and_the_next_run_makes_it_again(has_streams, ddpm_jobs):
    ddpm_jobs.run()
    files, damaged = ddpm_jobs.files(), ddpm_jobs.outputs / "00002.png"
    assert copies_of(damaged, ddpm_jobs) == [damaged]
    if not has_streams:
        shutil.rmtree(next(ddpm_jobs.path.glob("state-*/streams")))
    assert invoke("verify", ddpm_jobs.path).returncode == 0
    flip_a_bit(damaged)
    (ddpm_jobs.outputs / "00004.png").unlink()
    found = invoke("verify", ddpm_jobs.path)
    assert (found.returncode, "00002.png" in found.stdout, "00004.png" in found.stdout) == (1, True, True)
    ddpm_jobs.run()
    assert (ddpm_jobs.files(), steps_computed(ddpm_jobs)) == (files, [12, 8])
    assert invoke("verify", ddpm_jobs.path).returncode == 0


def test_the_copies_in_a_job_of_release_0_1_mend_its_outputs_until_gc_frees_them(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.generation.builders", builders)
    jobs = Jobs(tmp_path, **FIELDS)
    shutil.copytree(Path(__file__).with_name("stored") / "format-1", jobs.path)
    first = jobs.outputs / "00000.png"
    data, checkpoints = first.read_bytes(), CheckpointStore(jobs.path, stream="batch-00000")
    latents = checkpoints.load().state["latents"]
    flip_a_bit(first)
    assert [invoke("verify", jobs.path, *option).returncode for option in ([], ["--repair"])] == [1, 0]
    first.unlink()
    jobs.run(count=3)
    assert (first.read_bytes(), steps_computed(jobs)) == (data, [6, 6])
    invoke("gc", jobs.path, "--dry-run")
    assert len(copies_of(first, jobs)) == 2
    flip_a_bit(first)
    assert invoke("gc", jobs.path).returncode == invoke("verify", jobs.path).returncode == 0
    assert (first.read_bytes(), copies_of(first, jobs)) == (data, [first])
    assert checkpoints.load().state["latents"].equal(latents)
    assert invoke("gc", jobs.path, "--json").json()["removed"] == []


def test_a_batch_within_one_save_interval_costs_ten_requests(ddpm_jobs, s3_url, proxy):
    paths = []
    proxy.fault = lambda _method, path: paths.append(path)
    ddpm_jobs.run(store=s3_url, count=8, batch_size=4, checkpoint={"every_seconds": 600})
    outputs = [path for path in paths if path.endswith(("00004.png", "00005.png", "00006.png", "00007.png"))]
    # Four more are the contact sheet's reads. The tenth is the fence's look at job.json.
    assert (len(outputs), len([path for path in paths if "batch-00001" in path])) == (4 + 4, 5)


@pytest.mark.sweep
@pytest.mark.parametrize(("output", "name", "kind"), [("JPG", "a.jpg", "JPEG"), ("webp", "a.webp", "WEBP")])
def test_the_outputs_are_an_image_folder(output, name, kind, sd_jobs):
    import datasets

    prompts = [{"id": "a", "prompt": "ein Bär"}, {"id": "b 2", "prompt": "an owl"}]
    sd_jobs.run(prompts=prompts, output=output, steps=1)
    sd_jobs.run(name="poor", prompts=prompts, output={"format": output, "quality": 5}, steps=1)
    assert Image.open(sd_jobs.outputs / name).format == kind
    assert len(sd_jobs.files("poor")[name]) < len(sd_jobs.files()[name])
    assert json.loads(sd_jobs.files()["metadata.jsonl"].splitlines()[0]) == {"file_name": name, "text": "ein Bär"}
    loaded = datasets.load_dataset(
        "imagefolder", data_dir=str(sd_jobs.outputs), cache_dir=str(sd_jobs.folder / "cache")
    )
    assert [(row["text"], row["image"].size) for row in loaded["train"]] == [
        ("ein Bär", (16, 16)),
        ("an owl", (16, 16)),
    ]
