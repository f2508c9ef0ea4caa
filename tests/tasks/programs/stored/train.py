"""The program of the stored job. Its loops and variables are named in the checkpoint, so it must not change."""

from common import DataLoader, Net, finish, random, seed, stepped, torch

seed()
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
# Whole numbers, so that the batches' checksums are the same on every processor.
loader = DataLoader(range(20), 4, shuffle=True, num_workers=1)
losses = []
for _epoch in range(2):
    for numbers in loader:
        x = torch.stack([numbers % 2, numbers % 3, numbers % 5, numbers % 7], dim=1) * random.random()
        loss = model(x, x.sum(1, keepdim=True))["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        stepped(len(losses))
        if len(losses) == 8:
            break
finish(losses)
