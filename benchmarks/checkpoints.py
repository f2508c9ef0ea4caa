"""Saving and loading, against the peers: `python -m benchmarks.checkpoints [PART ...] [--chart FILE]`. Needs Linux."""

import argparse
import ctypes
import gc
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from diffusers import UNet2DModel

import stepsafe
from benchmarks import contenders as c
from benchmarks import distributed, generation, overlap
from benchmarks.chart import draw
from benchmarks.race import judge, race
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.tasks.training.branching import fork
from tests.support import s3
from tests.support.link import distant

COLUMNS = ["blocked", "durable", "load", "first blocked", "first durable"]


def unet():
    return UNet2DModel.from_pretrained("google/ddpm-cifar10-32")


def weights():
    return {name: tensor.clone() for name, tensor in unet().state_dict().items()}


def training_state():
    """The UNet, its EMA and AdamW's two moments: 572 MB. Flat, because safetensors takes nothing else."""
    model = weights()
    parts = {"model": torch.clone, "ema": torch.clone, "exp_avg": torch.randn_like, "exp_avg_sq": torch.rand_like}
    return {f"{part}.{name}": make(tensor) for part, make in parts.items() for name, tensor in model.items()}


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def enter(kinds, root, state):
    places = [f"{root}/{kind.__name__}" for kind in kinds]
    for place in places if "://" not in root else ():
        os.makedirs(place)
    return [kind(place, state) for kind, place in zip(kinds, places, strict=True)]


def show(title, state, figures):
    print(f"\n{title}: {size_of(state.values()) / 1e6:.0f} MB in {len(state)} tensors, in ms")
    print(f"{'':20}" + "".join(f"{column:>15}" for column in COLUMNS))
    for name, found in figures.items():
        print(f"{name:20}" + "".join(f"{found[key]:15.1f}" if key in found else " " * 15 for key in COLUMNS))


def disk(root):
    state, peers = training_state(), [c.TorchSave, c.Safetensors, c.Dcp, c.Orbax]
    figures = race(enter([c.Stepsafe, *peers, c.Memcpy, c.RawWrite], root, state), state, rounds=7)
    show("On disk", state, figures)
    ours = figures[c.Stepsafe.name]
    judge("blocked / DCP", ours["blocked"] / figures[c.Dcp.name]["blocked"], 0.6)
    judge("blocked / memcpy", ours["blocked"] / figures[c.Memcpy.name]["blocked"], 1.25)
    judge("durable / raw direct writes", ours["durable"] / figures[c.RawWrite.name]["durable"], 1.25)
    for key, target in [("durable", 0.8), ("load", 0.55)]:
        judge(f"{key} / the best peer", ours[key] / min(figures[peer.name][key] for peer in peers), target)
    return figures


def on_s3(root):
    state = weights()

    def measure(title, endpoint, kinds, targets):
        os.environ.update(s3.environment(endpoint))
        figures = race(enter(kinds, f"s3://{s3.BUCKET}/{len(kinds)}", state), state, rounds=7)
        show(title, state, figures)
        ours, theirs = figures[c.Stepsafe.name], figures[c.S3TorchConnector.name]
        for key, target in zip(("durable", "load"), targets, strict=True):
            judge(f"{key} / s3torchconnector", ours[key] / theirs[key], target)

    with s3.s3_server(root) as endpoint:
        measure("On S3 (SeaweedFS on loopback)", endpoint, [c.Stepsafe, c.S3TorchConnector, c.DcpFsspec], (0.95, 0.8))
        with distant(endpoint, delay=0.03) as far:
            measure("With 30 ms added to each request", far, [c.Stepsafe, c.S3TorchConnector], (1.0, 1.0))


def frozen(root):
    state, trained = training_state(), []
    for tensor in list(state.values())[::7]:
        if size_of([*trained, tensor]) <= 0.02 * size_of(state.values()):
            trained.append(tensor)
    fixed = [tensor for tensor in state.values() if all(tensor is not each for each in trained)]
    hashed, declared = c.Stepsafe(f"{root}/hashed", state), c.Stepsafe(f"{root}/declared", state, frozen=fixed)
    declared.name, rounds = "stepsafe, frozen=", 7
    figures = race([hashed, declared, *enter([c.Dcp], root, state)], state, rounds, changing=trained, load=False)
    show("98% frozen", state, figures)
    for each in (hashed, declared):
        stream = CheckpointStore(each.place).stream()
        entry = stream.listing().entries[-1]
        own = [size for name, size in stream.files.list(stream.data).items() if name.startswith(entry.position.name)]
        written = sum(own) + stream.files.list(stream.manifests)[entry.name]
        judge(f"{each.name}: bytes written, manifest included / bytes changed", written / size_of(trained), 1.1)
    judge("blocked with frozen= / DCP", figures[declared.name]["blocked"] / figures[c.Dcp.name]["blocked"], 0.1)


def peak_growth(work):
    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier part has freed would hide the growth
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def memory(root):
    state, cap = training_state(), 128 << 20

    def save(**options):
        with CheckpointStore(f"{root}/saves").writer(keep_last=1, **options) as writer:
            for step in range(3):
                torch._foreach_add_(list(state.values()), 1)
                writer.save(step, state)

    print("\nPeak extra memory")
    judge("saving / the state", peak_growth(save) / size_of(state.values()), 1.1)
    judge("saving with a cap of 128 MiB / the cap", peak_growth(lambda: save(max_staging_bytes=cap)) / cap, 1.1)
    loading = peak_growth(lambda: CheckpointStore(f"{root}/saves").load(into=state))
    judge("loading into tensors / the state", loading / size_of(state.values()), 0.3)
    with stepsafe.Run(f"{root}/trained") as run:
        run.track(state=state)
        list(run.steps(1))
    forking = peak_growth(lambda: fork(Job(f"{root}/trained"), None, Job(f"{root}/fork")))
    judge("fork / the state", forking / size_of(state.values()), 0.25)


def scaling(root):
    def measure(count, elements):
        state = {f"layer{index}": torch.randn(elements) for index in range(count)}
        return race([c.Stepsafe(f"{root}/{count}-{elements}", state)], state, rounds=3)[c.Stepsafe.name]

    print("\nTen times as much")
    for what, small, large in [("bytes", (100, 200_000), (100, 2_000_000)), ("tensors", (1000, 4000), (10_000, 4000))]:
        less, more = measure(*small), measure(*large)
        for key in ("blocked", "durable", "load"):
            judge(f"{key}, 10x the {what}", more[key] / less[key], 12)


def training(root, seconds=200):
    """The steps that no save touched are the run without checkpoints, under the same conditions."""
    model, ema, images = unet(), weights(), torch.randn(2, 3, 32, 32)
    optimizer, stamps = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), []
    with stepsafe.Run(root, keep_last=None) as run:
        run.track(model=model, optimizer=optimizer, ema=ema)
        for _ in run.steps(10**6):
            stamps.append(time.perf_counter())
            if stamps[-1] - stamps[0] > seconds:
                break
            model(images, 10).sample.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch._foreach_lerp_(list(ema.values()), list(model.state_dict().values()), 0.001)
    # Whole intervals only, from the second save to the last periodic one.
    saves = CheckpointStore(root).steps()[1:-1]
    durations = {step: stamps[step] - stamps[step - 1] for step in range(saves[0], saves[-1])}
    quiet = [took for step, took in durations.items() if not any(0 <= step - save <= 2 for save in saves)]
    interval = sum(durations.values()) / (len(saves) - 1)
    print(f"\nTraining at the default interval, which came to {interval:.0f} s")
    judge("time / time with no checkpoints", statistics.mean(durations.values()) / statistics.mean(quiet), 1.02)


PARTS = {
    "run": overlap.in_a_run,
    "disk": disk,
    "s3": on_s3,
    "quick-steps": generation.quick_steps,
    "ddp": distributed.replicated,
    "frozen": frozen,
    "memory": memory,
    "scaling": scaling,
    "training": training,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--chart", help="draw the disk figures into this image file")
    parser.add_argument("--folder", help="a folder on the disk to measure; by default the temporary one")
    options = parser.parse_args(arguments)
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=options.folder) as root:
            figures = PARTS[name](root)
        if name == "disk" and options.chart:
            draw(figures, options.chart)


if __name__ == "__main__":
    main()
