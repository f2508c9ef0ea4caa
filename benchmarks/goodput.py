"""One job under one seeded series of faults, in stepsafe and in plain Prefect: `python -m benchmarks.goodput`.

The plain flow is a good one. Its task retries a fresh process, which saves atomically with torch.save every 10 s.
Prefect knows nothing of steps, so only a timeout ends a hang: here, 1.5 times the undisturbed job.
"""

import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

STEPS, SEED = 800, 0
SAVE_EVERY_SECONDS = 10


def build():
    torch.set_num_threads(1)  # as beside a GPU, the machine has a core that the steps do not need
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def learn(model, optimizer, index, folder):
    """One step, which notes its own time. A fault that waits for it strikes once."""
    began = time.time()
    model(torch.randn(64, 1024)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    with open(f"{folder}/steps", "a") as steps:
        print(index, time.time() - began, file=steps)
    for fault in Path(folder).glob(f"{index}.*"):
        fault.unlink()
        if fault.suffix == ".kill":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600)


def recipe(run, folder):
    model, optimizer = build()
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(STEPS):
        learn(model, optimizer, step.index, folder)


def plain_loop(folder):
    (model, optimizer), file, first = build(), Path(folder, "checkpoint"), 0
    if file.exists():
        state = torch.load(file)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    saved_at = time.time()
    for index in range(first, STEPS):
        learn(model, optimizer, index, folder)
        if time.time() > saved_at + SAVE_EVERY_SECONDS or index + 1 == STEPS:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": index + 1}, f"{file}~"
            )
            os.replace(f"{file}~", file)
            saved_at = time.time()


def with_plain_prefect(folder, timeout):
    from prefect import flow, task

    @task(retries=100)
    def train():
        subprocess.run([sys.executable, __file__, folder], check=True, timeout=timeout)

    flow(lambda: train(), name="plain")()


def with_stepsafe(folder, _timeout):
    from stepsafe.flows.train import train

    job = {"name": "job", "store": folder, "recipe": f"{__file__}:recipe", "parameters": {"folder": folder}}
    train(job | {"stall_timeout": "5s"})


def race(contender, faults, timeout):
    """The clock's seconds, the useful ones by the steps' own notes, and our ledger if there is one."""
    from stepsafe.storage.job import Job
    from stepsafe.storage.status import job_status

    with tempfile.TemporaryDirectory(dir=".") as folder:
        for name in faults:
            Path(folder, name).touch()
        began = time.time()
        contender(os.path.abspath(folder), timeout)
        clock = time.time() - began
        last_times = dict(line.split() for line in Path(folder, "steps").read_text().splitlines())
        assert len(last_times) == STEPS
        job = Job(f"{folder}/job")
        return clock, sum(map(float, last_times.values())), job_status(job).ledger if job.identity() else None


def main():
    os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false", PREFECT_LOGGING_LEVEL="CRITICAL")
    from benchmarks.race import judge
    from stepsafe.deployments.server import local_server

    steps = random.Random(SEED).sample(range(STEPS), 6)
    kills = [f"{step}.kill" for step in steps[:4]]
    series = {"4 kills": kills, "4 kills and 2 hangs": kills + [f"{step}.hang" for step in steps[4:]]}
    with local_server(embedded=True):
        undisturbed = race(with_plain_prefect, [], None)[0]
        print(f"undisturbed, in plain Prefect: {undisturbed:.0f} s")
        clocks = {}
        for name, contender in itertools.product(series, (with_plain_prefect, with_stepsafe)):
            clocks[contender], useful, ledger = race(contender, series[name], 1.5 * undisturbed)
            print(f"{name}, {contender.__name__}: {clocks[contender]:.0f} s, goodput {useful / clocks[contender]:.2f}")
            if ledger:
                print("  ledger:", {key: round(seconds, 1) for key, seconds in ledger.seconds.items()})
                judge("time / plain Prefect's", clocks[with_stepsafe] / clocks[with_plain_prefect], 1)
                judge(
                    "the ledger's sum, off the clock by",
                    abs(sum(ledger.seconds.values()) / clocks[contender] - 1),
                    0.05,
                )
                judge("its useful time, off the steps' own by", abs(ledger.seconds["useful"] / useful - 1), 0.05)


if __name__ == "__main__":
    plain_loop(sys.argv[1]) if sys.argv[1:] else main()
