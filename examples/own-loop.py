"""A training loop of your own: a small diffusion model that learns to draw a spiral.

Kill it at any moment and start it again. It ends with the same weights.

    python examples/own-loop.py runs/spiral                  # as a script
    torchrun --nproc-per-node 2 examples/own-loop.py runs/spiral-2
    stepsafe run examples/own-loop.yaml                      # as a recipe, with retries and a page in Prefect
"""

import logging
import math
import sys

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import stepsafe


class Spiral(torch.utils.data.Dataset):
    """Noisy points on a spiral. Each sample has its own seed, so the noise is the same on any number of ranks."""

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        turn = index / len(self)
        point = 2 * turn * torch.tensor([math.cos(4 * math.pi * turn), math.sin(4 * math.pi * turn)])
        noise, time = torch.randn(2), torch.rand(1)
        return torch.cat([torch.lerp(point, noise, time), time]), noise - point


def train(run: stepsafe.Run, total_steps: int = 2000, learning_rate: float = 3e-3, workers: int = 0) -> None:
    network = nn.Sequential(
        nn.Linear(3, 128), nn.SiLU(), nn.Dropout(0.05), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 2)
    )
    ema = AveragedModel(network, run.device, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    model = run.parallelize(network)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=100)
    run.track(model=model, ema=ema, optimizer=optimizer, scheduler=scheduler)

    for step in run.steps(total_steps, data=Spiral(), batch_size=32, accumulate=2, workers=workers):
        total = 0.0
        for noisy, velocity in step.batches:
            error = nn.functional.mse_loss(model(noisy.to(run.device)), velocity.to(run.device))
            loss = error * step.weight / len(step.batches)
            loss.backward()
            total += loss.detach()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        ema.update_parameters(network)
        run.log(loss=total)

        if step.every(250):
            with run.evaluating():
                run.log(radius=draw(ema.eval(), run.device).norm(dim=1).mean())  # 1 for the real spiral


def draw(model: nn.Module, device: torch.device, steps: int = 20) -> torch.Tensor:
    points = torch.randn(500, 2, device=device)
    for time in torch.linspace(1, 1 / steps, steps, device=device):
        points = points - model(torch.cat([points, time.expand(len(points), 1)], dim=1)) / steps
    return points


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        with stepsafe.Run(sys.argv[1] if len(sys.argv) > 1 else "runs/spiral", seed=0) as run:
            train(run)
    except stepsafe.StepsafeError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    print(f"{run.url} is finished.")
