"""Generation jobs at the scale of a data set: `python -m benchmarks.data_sets [PART ...]`."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from diffusers import DDPMPipeline, UNet2DModel
from diffusers.models.unets.unet_2d import UNet2DOutput

from benchmarks.generation import in_turn, pretend_finished, ratio
from benchmarks.race import judge
from stepsafe.storage.backends.s3 import S3Files
from stepsafe.storage.job import Job
from stepsafe.storage.status import read_attempts
from stepsafe.tasks.generation.job import run_share
from stepsafe.tasks.generation.preparation import prepare
from stepsafe.tasks.generation.team import Share
from tests.support import s3, tiny
from tests.support.command import COMMAND
from tests.support.processes import start
from tests.tasks.generation.jobs import InProcessRunner, Jobs

PLAIN_LOOP = """
import sys, torch, diffusers
pipe = diffusers.DiffusionPipeline.from_pretrained(sys.argv[1])
pipe.set_progress_bar_config(disable=True)
for index in range(200):
    generator = torch.Generator().manual_seed(index)
    pipe(f"a fox {index}", num_inference_steps=4, generator=generator).images[0].save(f"{sys.argv[2]}/{index}.png")
"""


def waiting(size=8):
    """Its UNet only waits, for $STEP_SECONDS, as a process does for its GPU."""
    pipe = tiny.ddpm()[0]
    pipe = DDPMPipeline(UNet2DModel.from_config(pipe.unet.config, sample_size=size), pipe.scheduler)
    pipe.unet.forward = lambda sample, _timestep: (
        time.sleep(float(os.environ.get("STEP_SECONDS", 0))) or UNet2DOutput(sample)
    )
    return pipe


def large():
    return waiting(512)


def bytes_kept(root):
    (jobs := Jobs(root, pipeline="benchmarks.data_sets:large", count=16, batch_size=4)).run()
    sizes = {path: path.stat().st_size for path in jobs.path.rglob("*") if path.is_file()}
    latents = 16 * torch.empty(3, 512, 512).nbytes
    outputs = sum(size for path, size in sizes.items() if path.match("outputs/*.png"))
    judge(
        "16 items at 512 px: bytes kept, less the final latents / outputs",
        (sum(sizes.values()) - latents) / outputs,
        1.1,
    )


def requests(root):
    """The difference between a job of 40 batches and one of 20, so heartbeats count and the start does not."""
    jobs = Jobs(root, pipeline="benchmarks.data_sets:waiting", batch_size=4, checkpoint={"every_seconds": 600})

    def count(batches):
        with mock.patch.object(S3Files, "_session", autospec=True, side_effect=S3Files._session) as request:
            jobs.run(name=f"job-{batches}", store=f"s3://{s3.BUCKET}", count=4 * batches)
        return request.call_count

    with s3.s3_server(root) as endpoint, mock.patch.dict(os.environ, s3.environment(endpoint)):
        count(1)
        judge("S3 requests for a batch of 4", (count(40) - count(20)) / 20, 12)


def quick_items(root):
    """Whole processes, on a tiny Stable Diffusion with 4 steps."""
    jobs = Jobs(root, model=tiny.save_sd(root / "model"), prompts=[f"a fox {index}" for index in range(200)])
    fresh = itertools.count()

    def ours():
        subprocess.run(
            [COMMAND, "run", jobs.write(store=f"runs-{next(fresh)}"), "--direct"], check=True, capture_output=True
        )

    def plain():
        subprocess.run([sys.executable, "-c", PLAIN_LOOP, root / "model", root], check=True, capture_output=True)

    seconds = in_turn({"ours": ours, "plain": plain}, rounds=3)
    judge(
        f"200 quick items / a plain loop ({statistics.median(seconds['plain']):.1f} s)",
        ratio(seconds, "ours", "plain"),
        1.05,
    )


def _work(jobs, index, step_seconds):
    os.environ["STEP_SECONDS"] = str(step_seconds)
    with InProcessRunner([]) as runner:
        run_share(jobs.spec(), runner, Share(index=index, of=2, run_id="parent"))


def unequal_workers(root):
    """From the first step to the last, against steps that are split so that both workers end at once."""
    jobs, seconds = Jobs(root, pipeline="benchmarks.data_sets:waiting", count=40), (0.2, 0.8)
    with InProcessRunner([]) as runner:
        prepare(jobs.spec(), Job(jobs.path), runner, is_spread=True)
    for worker in [start(_work, jobs, index, each) for index, each in enumerate(seconds)]:
        worker.result()
    attempts = read_attempts(Job(jobs.path))
    took = max(each.stepped for each in attempts) - min(each.stepping_from for each in attempts)
    judge(
        "two workers, one four times slower / the ideal split", took * sum(1 / each for each in seconds) / (40 * 4), 1.2
    )


def update(root):
    rows = [{"id": f"bird-{number}", "prompt": f"a bird, study {number}", "#family": "owl"} for number in range(30_000)]
    jobs = Jobs(root, model=tiny.save_sd(root / "model"), prompts="rows.jsonl", batch_size=4, on_change="update")
    jobs.write_rows("rows.jsonl", rows)
    pretend_finished(jobs.spec())
    for row in rows[::3000]:
        row["prompt"] += ", mended"
    jobs.write_rows("rows.jsonl", rows)
    began = time.time()
    subprocess.run([COMMAND, "run", jobs.write(), "--direct"], check=True, capture_output=True)
    made = [row for row in jobs.index() if row["file"].endswith(".png")]
    judge(
        f"seconds to the first step after changing 10 rows of 30,000 ({len(made)} made)",
        read_attempts(Job(jobs.path))[0].stepping_from - began,
        15,
    )


PARTS = {"bytes": bytes_kept, "requests": requests, "quick": quick_items, "workers": unequal_workers, "update": update}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    for name in parser.parse_args(arguments).parts or PARTS:
        with tempfile.TemporaryDirectory() as root:
            PARTS[name](Path(root))


if __name__ == "__main__":
    main()
