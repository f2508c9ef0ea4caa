"""Programs under `stepsafe exec`, against the same programs run bare: `python -m benchmarks.programs [FRAMEWORK ...]`.

This file is also the program. Its largest model has 50 million weights, so a checkpoint with AdamW's moments is 600 MB.
"""

import itertools
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FRAMEWORKS = ("trainer", "lightning", "accelerate")
BATCH = 64


class Noise(Dataset):
    def __init__(self, width):
        self.width = width

    def __len__(self):
        return 1000 * BATCH

    def __getitem__(self, index):
        return {"x": torch.randn(self.width)}


class Model(nn.Module):
    """It notes when each step's work begins and ends. What lies between two steps is the framework's time, or ours."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(48)))

    def forward(self, x):
        note("begin")
        return {"loss": self.layers(x).square().mean()}


def note(event):
    print(f"\n@ {event} {time.time()}", flush=True)


def train_with_trainer(model, data, steps, save_every):
    from transformers import Trainer, TrainingArguments

    saving = {"save_steps": save_every, "save_total_limit": 1} if save_every else {"save_strategy": "no"}
    settings = {"max_steps": steps, "per_device_train_batch_size": BATCH, "report_to": [], "disable_tqdm": True}
    Trainer(model, TrainingArguments("out", use_cpu=True, **settings, **saving), train_dataset=data).train()


def train_with_lightning(model, data, steps, save_every):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    module = Module()
    module.model = model
    saving = [lightning.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=save_every)] if save_every else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=steps, callbacks=saving, enable_checkpointing=bool(saving), **quiet)
    trainer.fit(module, DataLoader(data, BATCH, shuffle=True))


def train_with_accelerate(model, data, steps, save_every):
    from accelerate import Accelerator

    accelerator, optimizer = Accelerator(cpu=True), torch.optim.AdamW(model.parameters(), fused=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, BATCH, shuffle=True))
    for step, batch in enumerate(itertools.islice(loader, steps), 1):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if save_every and step % save_every == 0:
            accelerator.save_state(f"out/{step}")


def program(framework, width, steps, save_every):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    register_optimizer_step_post_hook(lambda *_: note("end"))
    globals()[f"train_with_{framework}"](Model(width), Noise(width), steps, save_every)


class Timing:
    """Of one run of the program, in seconds."""

    def __init__(self, arguments, protected=None):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            prefix = [] if protected is None else [sys.executable, "-m", "stepsafe", "exec", "job", *protected, "--"]
            began = time.time()
            words = [*prefix, sys.executable, str(Path(__file__).absolute()), json.dumps(arguments)]
            done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        stamps = [float(line.split()[2]) for line in done.stdout.splitlines() if line.startswith("@ ")]
        begins, ends = stamps[::2], stamps[1::2]
        self.start = begins[0] - began
        self.work = [end - begin for begin, end in zip(begins, ends, strict=True)]
        self.gaps = [begin - end for end, begin in zip(ends, begins[1:], strict=False)]

    def save(self, every):
        """The median time by which the gap after a save is longer than other gaps. The first save is left out."""
        others = [gap for step, gap in enumerate(self.gaps, 1) if step % every]
        return statistics.median(self.gaps[2 * every - 1 :: every]) - statistics.median(others)


def measure(framework):
    from benchmarks.race import judge

    print(f"\n{framework}")
    every, steps = 8, 33
    theirs = Timing([framework, 1024, steps, every])
    ours = Timing([framework, 1024, steps, 0], ["--set", f"checkpoint.every_steps={every}"])
    blocked, their_blocked = ours.save(every), theirs.save(every)
    print(f"  a save blocks for {1000 * blocked:.0f} ms, and the framework's for {1000 * their_blocked:.0f} ms")
    judge("blocked / the framework's own save", blocked / their_blocked, 0.2)

    # Whole runs vary by more than protection costs. So take what it adds between two steps, over a step's time.
    sizes = {"short steps": [framework, 256, 300, 0], "longer steps": [framework, 768, 100, 0]}
    rounds = {title: (Timing(arguments), Timing(arguments, [])) for title, arguments in sizes.items()}
    for title, (bare, ours) in rounds.items():
        added = statistics.mean(ours.gaps) - statistics.mean(bare.gaps)
        step = statistics.mean(bare.work) + statistics.mean(bare.gaps)
        whole = sum(ours.work + ours.gaps) / sum(bare.work + bare.gaps)
        print(f"  a step of {1000 * step:.0f} ms gains {1000 * added:.2f} ms, saves included. Whole runs: {whole:.3f}")
        judge(f"time / bare with {title}, at the default interval", 1 + added / step, 1.02)
    judge("seconds later to the first step", statistics.mean(b.start - a.start for a, b in rounds.values()), 2)


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1].startswith("["):
        program(*json.loads(sys.argv[1]))
    else:
        for name in sys.argv[1:] or FRAMEWORKS:
            measure(name)
