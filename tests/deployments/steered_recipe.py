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
    while (control / f"hold-{place}").exists() and not signalled():
        time.sleep(0.1)
    if (control / f"fail-{place}").exists():
        raise RuntimeError(f"told to *fail* at <b>{place}</b>")


def train(run, total_steps=20):
    print("token:", os.environ.get("TOKEN"))
    pass_through("load")
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(total_steps):
        pass_through(step.index)
        inputs = torch.randn(32, 4)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)
