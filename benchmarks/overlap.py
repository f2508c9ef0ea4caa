"""How long a save holds up a real `Run`, against DCP's `async_save` of the same state in the same loop.

One thread computes, which stands in for a GPU's work and leaves a core free. stepsafe's time is the gap between two
steps, plus the wait before the next optimizer step. DCP's is `async_save` alone, on a state dict already made.
"""

import copy
import os
import shutil
import statistics
import time
from collections import defaultdict

import torch
import torch.distributed.checkpoint as dcp
from diffusers import UNet2DModel
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stepsafe
from benchmarks.race import judge
from stepsafe.storage import CheckpointStore
from stepsafe.tasks.agent.overlap import REHEARSALS
from tests.support.processes import wait_until

ROUNDS = 5
CASES = {
    "as it is": {},
    "with an EMA, 572 MB": {"with_ema": True},
    "with weights that are mapped from a file": {"mapped": True},
    "with overlap=False": {"overlap": False},
}


def blocked(root, with_ema=False, mapped=False, **options):
    """Milliseconds of each save, for stepsafe and for DCP. `from_pretrained` leaves weights `mapped` from a file."""
    model, images = UNet2DModel.from_pretrained("google/ddpm-cifar10-32"), torch.randn(1, 3, 32, 32)
    model = model if mapped else copy.deepcopy(model)
    optimizer, weights = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), list(model.state_dict().values())
    ema = {"ema": {name: each.clone() for name, each in model.state_dict().items()}} if with_ema else {}
    store, stamps, times = CheckpointStore(f"{root}/job"), {}, defaultdict(list)
    # Global hooks run in the order of their registration, and before the optimizer's own.
    first = register_optimizer_step_pre_hook(lambda *_: stamps.update(waiting=time.perf_counter()))
    optimizer.register_step_pre_hook(lambda *_: stamps.update(released=time.perf_counter()))
    with first, stepsafe.Run(store.url, every_steps=1, keep_last=1, device="cpu", **options) as run:
        run.track(model=model, optimizer=optimizer, **ema)
        for step in run.steps(1 + REHEARSALS + ROUNDS):
            gap = time.perf_counter() - stamps.get("ended", 0)
            model(images, 10).sample.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            for average in ema.values():
                torch._foreach_lerp_(list(average.values()), weights, 0.001)
            if step.index:
                times["stepsafe"].append(1000 * (gap + stamps["released"] - stamps["waiting"]))
                wait_until(lambda index=step.index: store.steps() == [index])
                times["DCP"].append(_dcp_blocked(f"{root}/dcp", {"model": model, "optimizer": optimizer}, ema))
            stamps["ended"] = time.perf_counter()
    shutil.rmtree(store.url)
    return times


def _dcp_blocked(folder, objects, more):
    state, began = {name: each.state_dict() for name, each in objects.items()} | more, time.perf_counter()
    pending = dcp.async_save(state, storage_writer=dcp.FileSystemWriter(folder), no_dist=True)
    seconds = time.perf_counter() - began
    pending.result()
    shutil.rmtree(folder)
    os.sync()
    return 1000 * seconds


def in_a_run(root):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    print("\nIn a Run: the UNet with AdamW's moments, 429 MB, in ms")
    for title, options in CASES.items():
        times = blocked(root, **options)
        ours, theirs = (statistics.median(times[name][REHEARSALS:]) for name in ("stepsafe", "DCP"))
        rehearsals = " and ".join(f"{each:.0f}" for each in times["stepsafe"][:REHEARSALS])
        print(f"{title}: stepsafe blocks {ours:.1f}, and {rehearsals} in the first saves; DCP {theirs:.1f}")
        judge("blocked / DCP", ours / theirs, 0.1)
    torch.set_num_threads(threads)
