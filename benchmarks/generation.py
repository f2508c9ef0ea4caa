"""Generation, against plain diffusers: `python -m benchmarks.generation [PART ...]`."""

import argparse
import gc
import itertools
import os
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import torch
from diffusers import DDPMPipeline, DPMSolverMultistepScheduler
from diffusers.models.unets.unet_2d import UNet2DOutput

import stepsafe
from benchmarks.race import judge
from stepsafe.storage.backends.files import Files
from stepsafe.storage.job import Job
from stepsafe.storage.status import mark_done
from stepsafe.tasks.generation.items import id_of, items_of
from stepsafe.tasks.generation.job import run_generation
from stepsafe.tasks.generation.outputs import File
from stepsafe.tasks.generation.plan import Plan
from stepsafe.tasks.process.runner import DirectRunner
from stepsafe.tasks.specs.generate import GenerateJob
from tests.support import s3, tiny
from tests.support.link import distant

STEPS, BATCH = 25, 4


def timed(work):
    gc.collect()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turn(works, rounds):
    """Seconds by name, round by round. The order alternates, so that a drifting machine favours none."""
    seconds = {name: [] for name in works}
    for number in range(rounds):
        for name in list(works)[:: -1 if number % 2 else 1]:
            seconds[name].append(timed(works[name]))
    return seconds


def ratio(seconds, name, peer):
    return statistics.median(ours / theirs for ours, theirs in zip(seconds[name], seconds[peer], strict=True))


def generate(pipe, steps=STEPS):
    generators = [torch.Generator().manual_seed(seed) for seed in range(BATCH)]
    return pipe(batch_size=BATCH, num_inference_steps=steps, generator=generators, output_type="np").images


def cifar_pipeline():
    pipe = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.scheduler = DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def overhead(root):
    """Whole calls vary by more than saving costs. So add up what it costs between the UNet's calls, and during them."""
    pipe, stamps = cifar_pipeline(), []
    for register in (pipe.unet.register_forward_pre_hook, pipe.unet.register_forward_hook):
        register(lambda *_: stamps.append(time.perf_counter()))

    def split(call, steps=STEPS):
        stamps.clear()
        whole = timed(lambda: generate(call, steps))
        inside = [end - start for start, end in zip(stamps[::2], stamps[1::2], strict=True)]
        return whole - sum(inside), inside

    # With a save after every second step, the UNet's calls take turns with and without one in the background.
    _, inside = split(stepsafe.resumable(pipe, f"{root}/alternating", every_steps=2), steps=300)
    slowed = (
        statistics.median(2 * inside[n] / (inside[n - 1] + inside[n + 1]) for n in range(2, len(inside) - 1, 2)) - 1
    )
    between = statistics.median(split(stepsafe.resumable(pipe, f"{root}/{n}"))[0] - split(pipe)[0] for n in range(3))
    added = between / (STEPS * statistics.median(inside))
    print(f"A checkpoint at every step adds {added:.1%} between the UNet's calls, and slows them by {slowed:.1%}")
    judge("together / plain diffusers", 1 + added + slowed, 1.03)


def cifar(root):
    """Whole calls are timed, so claiming the job and fingerprinting the model count too."""
    pipe = cifar_pipeline()
    expected, fresh = generate(pipe), itertools.count()

    def ours(url):
        if not (generate(stepsafe.resumable(pipe, url)) == expected).all():
            raise AssertionError(f"{url} gave other pixels than plain diffusers")

    ours(f"{root}/finished")
    works = {
        "plain": lambda: generate(pipe),
        "saving": lambda: ours(f"{root}/{next(fresh)}"),
        "replay": lambda: ours(f"{root}/finished"),
    }
    seconds = in_turn(works, rounds=7)
    plain = statistics.median(seconds["plain"])
    print(f"google/ddpm-cifar10-32, {BATCH} images, {STEPS} steps of {1000 * plain / STEPS:.0f} ms")
    judge("a checkpoint at every step / plain diffusers", ratio(seconds, "saving", "plain"), 1.03)
    judge("replay from disk / plain diffusers", ratio(seconds, "replay", "plain"), 0.03)
    if s3.find_weed() is None:
        print(f"  replay from S3 was not run: {s3.HOW_TO_INSTALL}")
        return
    with s3.s3_server(root) as endpoint, mock.patch.dict(os.environ, s3.environment(endpoint)):
        url = f"s3://{s3.BUCKET}/finished"
        ours(url)
        seconds = in_turn({"plain": works["plain"], "replay": lambda: ours(url)}, rounds=3)
    judge("replay from S3 on loopback / plain diffusers", ratio(seconds, "replay", "plain"), 0.10)


def quick_steps(root):
    """A UNet that only waits stands in for a GPU. Timed from the first step's start to the last one's end."""
    pipe, stamps, fresh = tiny.ddpm()[0], [], itertools.count()

    def denoise(sample, _timestep):
        stamps.append(time.perf_counter())
        time.sleep(0.05)
        stamps.append(time.perf_counter())
        return UNet2DOutput(sample / 2)

    def seconds(call):
        stamps.clear()
        return timed(lambda: generate(call, 50)), stamps[-1] - stamps[0]

    def ours(**options):
        return stepsafe.resumable(pipe, f"s3://{s3.BUCKET}/{next(fresh)}", **options)

    pipe.unet.forward = denoise
    with (
        s3.s3_server(root) as endpoint,
        distant(endpoint, delay=0.1) as far,
        mock.patch.dict(os.environ, s3.environment(far)),
    ):
        rounds = [(seconds(ours()), seconds(pipe)) for _ in range(5)]
        waiting = seconds(ours(every_steps=1))[1] / rounds[0][1][1]
    added = statistics.median(own[0] - plain[0] for own, plain in rounds)
    print(f"\n50 steps of 50 ms, 100 ms to the store. Claiming and finishing the job add {added:.1f} s to a call")
    judge("the steps / plain diffusers", statistics.median(own[1] / plain[1] for own, plain in rounds), 1.05)
    print(f"  with every_steps=1: {waiting:.1f}")


def long_loops(root):
    """On a model so small that stepsafe's own work is most of a step."""
    pipe, fresh = tiny.ddpm()[0], itertools.count()

    def run(steps, name):
        return lambda: generate(stepsafe.resumable(pipe, f"{root}/{steps}-{name()}"), steps)

    print("1,000 steps against 100, per step")
    for what, name in {"recording": lambda: next(fresh), "replay": lambda: "finished"}.items():
        works = {steps: run(steps, name) for steps in (100, 1000)}
        for steps in works if what == "replay" else [100]:
            works[steps]()
        seconds = in_turn(works, rounds=3)
        each = 1000 * statistics.median(seconds[100]) / 100
        judge(f"{what} (from {each:.1f} ms)", ratio(seconds, 1000, 100) / 10, 1.1)


def prompt_job(root, count, name):
    prompts = Path(root, f"{count}.csv")
    if not prompts.exists():
        rows = (f'"a red fox in deep snow, study {n}",{n},{3 + n % 2}\n' for n in range(count))
        prompts.write_text("prompt,seed,guidance_scale\n" + "".join(rows))
    return GenerateJob(name=f"{count}-{name}", store=root, model="not/loaded", prompts=str(prompts), batch_size=50)


def plan(spec):
    job, stored = Job(spec.url), Plan()
    job.identify("generate", spec.definition())
    stored.amend(job, stored.amendment(job, spec, items_of(spec)[0]))
    return job, stored


def pretend_finished(spec):
    """The records and files of a finished job, with one byte for each output."""
    job, stored = plan(spec)
    os.mkdir(f"{spec.url}/outputs")
    for batch in stored.batches.values():
        rows = [File.of(f"{id_of(item)}.wav", b"x").row(item, batch) for item in batch.items]
        for row in rows:
            Path(spec.url, "outputs", row["file"]).write_bytes(b"x")
        mark_done(job, batch.stream, STEPS, rows)
    resume(spec)


def resume(spec):
    with DirectRunner() as runner:
        run_generation(spec, runner)


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def requests_of(work):
    with mock.patch.object(Files, "_request", autospec=True, side_effect=Files._request) as request:
        work()
    return request.call_count


def many_prompts(root):
    small, large, fresh = 10_000, 100_000, itertools.count()
    for count in (small, large):
        pretend_finished(prompt_job(root, count, "finished"))
    kinds = {
        "planning": lambda count: plan(prompt_job(root, count, next(fresh))),
        "resuming": lambda count: resume(prompt_job(root, count, "finished")),
    }
    print(f"{large:,} prompts against {small:,}, per prompt")
    for what, work in kinds.items():
        works = {count: lambda count=count, work=work: work(count) for count in (small, large)}
        seconds = in_turn(works, rounds=3)
        judge(f"{what}, time (to {statistics.median(seconds[large]):.1f} s)", ratio(seconds, large, small) / 10, 1.25)
        peaks = {count: peak_bytes(works[count]) for count in works}
        judge(f"{what}, memory (to {peaks[large] >> 20} MiB)", peaks[large] / peaks[small] / 10, 1.25)
    print(f"  requests to resume: {requests_of(works[small])} and {requests_of(works[large])}")


PARTS = {"cifar": cifar, "overhead": overhead, "quick": quick_steps, "steps": long_loops, "prompts": many_prompts}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    for name in parser.parse_args(arguments).parts or PARTS:
        with tempfile.TemporaryDirectory() as root:
            PARTS[name](root)


if __name__ == "__main__":
    main()
