"""An ordinary training script, which knows nothing of stepsafe. It learns to take the noise out of a spiral."""

import argparse
import hashlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=40)
args = parser.parse_args()

torch.manual_seed(0)
angles = 6 * torch.rand(4096, 1)
spiral = angles * torch.cat([angles.cos(), angles.sin()], dim=1) / 6
loader = DataLoader(TensorDataset(spiral), batch_size=128, shuffle=True)
model = nn.Sequential(nn.Linear(2, 512), nn.SiLU(), nn.Dropout(0.1), nn.Linear(512, 512), nn.SiLU(), nn.Linear(512, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
total_steps = args.epochs * len(loader)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)

for epoch in range(args.epochs):
    for (points,) in loader:
        noise = torch.randn_like(points)
        loss = (model(points + 0.1 * noise) - noise).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.4f}")

print("weights:", hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy()).hexdigest()[:16])
