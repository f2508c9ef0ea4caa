"""A user's recipe that a test steers through files in the folder $CONTROL. It is deployed as a file, as users' are."""

import json
import os
import time
from pathlib import Path

import torch

from stepsafe.tasks.stopping import signalled


def pass_through(place):
    """Wait here while the test holds this place, or fail if it says so."""
    if "CONTROL" not in os.environ:
        return
    control = Path(os.environ["CONTROL"])
    with open(control / "trace", "a") as trace:
        trace.write(json.dumps({"place": place, "child": os.getpid(), "flow": os.getppid()}) + "\n")
    (control / f"reached-{place}").touch()
    while (control / f"hold-{place}").exists() and not signalled():
        time.sleep(0.1)
    if (control / f"fail-{place}").exists():
        raise RuntimeError(f"told to *fail* at <b>{place}</b>")


def train(run, total_steps=20, device_seconds=0):
    print("token:", os.environ.get("TOKEN"))
    pass_through("load")
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    # Momentum by hand, because torch.optim would add seconds of imports to each of the many restarts.
    momentum = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    run.track(model=model, momentum=momentum)
    for step in run.steps(total_steps):
        pass_through(step.index)
        inputs = torch.randn(32, 4)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        time.sleep(device_seconds)  # a GPU's work, which leaves the cores free
        for name, weight in model.named_parameters():
            weight.data -= 0.02 * momentum[name].mul_(0.8).add_(weight.grad)
        model.zero_grad()
        run.log(loss=loss)
