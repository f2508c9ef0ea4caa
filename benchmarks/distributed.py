"""Saving under FSDP2 and DDP from several ranks, against DCP's async_save: `python -m benchmarks.distributed [RANKS]`.

The state is the UNet of google/ddpm-cifar10-32 with AdamW and an EMA. stepsafe's time is the whole gap between two
steps of a `Run`, with its checks and collectives. DCP's is `async_save` alone, on a state dict already made.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict

from benchmarks.race import judge
from stepsafe.storage import CheckpointStore
from stepsafe.tasks.process.child_process import through_torchrun

ROUNDS = 4


def one_rank(folder, strategy):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from diffusers import UNet2DModel
    from torch.distributed.checkpoint.state_dict import get_state_dict

    import stepsafe

    store, times = CheckpointStore(f"{folder}/stepsafe"), defaultdict(list)

    def record(name, began):
        dist.all_reduce(seconds := torch.tensor(time.perf_counter() - began), dist.ReduceOp.MAX)
        times[name].append(1000 * seconds.item())

    def settle():
        os.sync()
        dist.barrier()
        return time.perf_counter()

    with stepsafe.Run(store.url, device="cpu", strategy=strategy, every_steps=1, keep_last=2) as run:
        model = run.parallelize(UNet2DModel.from_pretrained("google/ddpm-cifar10-32"))
        optimizer = torch.optim.AdamW(model.parameters())
        ema = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        run.track(model=model, optimizer=optimizer, ema=ema)
        began, group = None, dist.new_group(backend="gloo")
        for step in run.steps(ROUNDS + 2):
            if began is not None:
                record("stepsafe blocked", began)
                while step.index not in store.steps():
                    time.sleep(0.005)
                record("stepsafe durable", began)
            for weight, average in zip(model.parameters(), ema.values(), strict=True):
                weight.grad = torch.full_like(weight, step.index + 1)
                average.add_(1)  # so that every byte has to be written again
            optimizer.step()
            optimizer.zero_grad()
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), ema=ema)
            began = settle()
            pending = dcp.async_save(state, storage_writer=dcp.FileSystemWriter(f"{folder}/dcp"), process_group=group)
            record("DCP blocked", began)
            pending.result()
            record("DCP durable", began)
            if run.rank == 0:
                shutil.rmtree(f"{folder}/dcp")
            began = settle()
    if run.rank == 0:
        report(store, strategy, run.world_size, {name: statistics.median(each[1:]) for name, each in times.items()})


def report(store, strategy, ranks, times):
    written = Counter()
    for name, file in store.manifest(store.history()[-1]).contents.files.items():
        written[name.split("-")[2]] += file.size
    print(
        f"\n{strategy} on {ranks} ranks, {written.total() / 1e6:.0f} MB; the slowest rank's, median of {ROUNDS} saves"
    )
    judge("the most that one rank writes / the state", max(written.values()) / written.total(), 1.1 / ranks)
    for what in ("blocked", "durable"):
        ours, theirs = times[f"stepsafe {what}"], times[f"DCP {what}"]
        print(f"  {what}: stepsafe {ours:.0f} ms, DCP async_save {theirs:.0f} ms, ratio {ours / theirs:.2f}")


def measure(folder, strategy, ranks):
    launch = through_torchrun(ranks)
    command = [*launch["launcher"], sys.executable, "-m", __spec__.name, folder, strategy]
    subprocess.run(command, env=os.environ | launch["environment"], check=True)


def replicated(folder):
    measure(folder, "ddp", 2)


def main(ranks=2):
    for strategy in ("fsdp", "ddp"):
        with tempfile.TemporaryDirectory(prefix="stepsafe-benchmark-") as folder:
            measure(folder, strategy, int(ranks))


if __name__ == "__main__":
    (one_rank if "RANK" in os.environ else main)(*sys.argv[1:])
