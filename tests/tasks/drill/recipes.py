"""A small training loop, with the mistakes that people make."""

import numpy as np
import torch


def train(run, total_steps=20, forget=()):
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model[0].parameters(), 0.01)
    head = torch.optim.SGD(model[2].parameters(), 0.01, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    noise = torch.Generator().manual_seed(1)
    unseeded = np.random.default_rng(None if "seed" in forget else 0)
    state = {"optimizer": optimizer, "head": head, "scheduler": scheduler, "noise": noise, "unseeded": unseeded}
    run.track(model=model, **{name: value for name, value in state.items() if name not in forget})
    for step in run.steps(total_steps, data=torch.randn(50, 4), batch_size=8):
        inputs = step.batches[0] + torch.randn(8, 4, generator=noise) * unseeded.random()
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        head.step()
        scheduler.step()
        model.zero_grad()
        run.log(loss=loss)
