"""Running contenders in turn, round after round, so that the machine's moods hit all alike."""

import gc
import os
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch


def forget_cached(folder):
    """Make the next read come from the disk."""
    for path in Path(folder).rglob("*") if hasattr(os, "posix_fadvise") else ():
        if path.is_file():
            descriptor = os.open(path, os.O_RDONLY)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)


def race(contenders, state, rounds, changing=None, load=True):
    """Milliseconds by contender: the first save, and the medians of the later saves and of the loads."""
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()} if load else {}
    times = {contender.name: defaultdict(list) for contender in contenders}
    for step in range(rounds + 1):
        # Each leaves the disk and the caches in its own state, so none may always follow the same one.
        for contender in random.Random(step).sample(contenders, len(contenders)):
            torch._foreach_add_(changing or list(state.values()), 1)
            gc.collect()
            began = time.perf_counter()
            wait = contender.save(step, state)
            blocked = time.perf_counter() - began
            wait()
            durable = time.perf_counter() - began
            first = "" if step else "first "
            times[contender.name][f"{first}blocked"].append(blocked)
            times[contender.name][f"{first}durable"].append(durable)
            contender.settle()
            if load and not contender.limit:
                times[contender.name]["load"].append(_timed_load(contender, step, state, into))
            contender.tidy(step)
            os.sync()
    for contender in contenders:
        contender.close()
    return {name: {key: 1000 * statistics.median(each) for key, each in found.items()} for name, found in times.items()}


def _timed_load(contender, step, state, into):
    torch._foreach_zero_(list(into.values()))
    forget_cached(contender.place)
    began = time.perf_counter()
    contender.load(step, into)
    seconds = time.perf_counter() - began
    if not all(torch.equal(into[name], tensor) for name, tensor in state.items()):
        raise AssertionError(f"{contender.name} loaded other values than it saved")
    return seconds


def judge(what, ratio, target):
    print(f"  {what}: {ratio:.3f} (target {target}{'' if ratio <= target else ', MISSED'})", flush=True)
