"""An ordinary Accelerate script, made to resume exactly. docs/migrating.md shows what was changed.

python examples/train-accelerate.py runs/accelerated
accelerate launch examples/train-accelerate.py runs/accelerated
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepsafe


def train(run: stepsafe.Run, total_steps: int = 300) -> None:
    accelerator = Accelerator()
    inputs = torch.randn(100, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=10, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)

    for step in run.steps(total_steps, data=loader):
        batch, target = step.batches[0]
        loss = nn.functional.mse_loss(model(batch), target)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        run.log(loss=loss)


if __name__ == "__main__":
    with stepsafe.Run(sys.argv[1] if len(sys.argv) > 1 else "runs/accelerated", seed=0) as run:
        train(run)
