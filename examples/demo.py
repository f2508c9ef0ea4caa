"""What `make demo` runs: generate images, get killed, resume, and compare with plain diffusers."""

import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

from stepsafe.storage.job import Job
from stepsafe.storage.removal import remove_job
from stepsafe.storage.status import committed_steps
from stepsafe.tasks.specs.job_file import load_job

JOB_FILE = Path(__file__).with_name("generate-cifar.yaml")
STORE = "runs/demo"
RUN = [
    str(Path(sys.executable).with_name("stepsafe")),
    "run",
    str(JOB_FILE),
    "--store",
    STORE,
    "--set",
    "dtype=float32",
]
KILL_AT_STEP = 12


def say(text):
    print(f"\n== {text}", flush=True)


def run_until_killed(url):
    with subprocess.Popen(RUN, start_new_session=True) as process:
        try:
            while committed_steps(Job(url)) < KILL_AT_STEP:
                if process.poll() is not None:
                    sys.exit("The job ended before it could be killed.")
                time.sleep(0.1)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if sys.stderr.isatty():
        print("\x1b[?25h", end="", file=sys.stderr)  # the progress bar had no chance to show the cursor again


def first_batch_undisturbed(spec):
    import diffusers
    import torch

    from stepsafe.tasks.devices import resolve_device

    warnings.simplefilter("ignore")
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    pipe = diffusers.DiffusionPipeline.from_pretrained(spec.model)
    pipe.scheduler = getattr(diffusers, spec.scheduler).from_config(pipe.scheduler.config)
    pipe.to(resolve_device(spec.resources.device))
    pipe.set_progress_bar_config(disable=True)
    generators = [torch.Generator("cpu").manual_seed(spec.seed + each) for each in range(spec.batch_size)]
    return pipe(batch_size=spec.batch_size, num_inference_steps=spec.steps, generator=generators).images


def main():
    from PIL import Image

    spec = load_job(JOB_FILE, STORE)
    if Job(spec.url).identity():
        remove_job(Job(spec.url))

    say(f"Generating {spec.count} images with {spec.model} in a Prefect flow.")
    run_until_killed(spec.url)
    say(f"Killed with SIGKILL at step {committed_steps(Job(spec.url))}. Running the same command again.")
    if status := subprocess.call(RUN):
        sys.exit(status)

    say("Making the interrupted batch again with plain diffusers.")
    files = sorted(Path(spec.url, "outputs").glob("*.png"))[: spec.batch_size]
    resumed = [Image.open(path).tobytes() for path in files]
    if resumed != [image.tobytes() for image in first_batch_undisturbed(spec)]:
        sys.exit("The images differ.")
    say(f"Its {len(resumed)} images are identical, byte for byte. See {STORE}/{spec.name}/samples/contact-sheet.png")


if __name__ == "__main__":
    main()
