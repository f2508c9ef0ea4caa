"""A loop as diffusers' examples write it."""

import glob

from accelerate import Accelerator
from common import DataLoader, Net, Points, Stream, finish, options, os, reach, seed, stepped, torch


def evaluate(model, loader):
    model.eval()
    losses = []
    with torch.no_grad():
        for number, batch in enumerate(loader):
            losses.append(model(**batch)["loss"].item())
            if number == 1:
                break
    model.train()
    return losses


def main(args):
    seed()
    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    workers = {"num_workers": args.workers, "persistent_workers": args.persistent}
    size = 18 * accelerator.num_processes
    loader = DataLoader(Stream(20) if args.stream else Points(size), 4, shuffle=not args.stream, **workers)
    held_out = DataLoader(Points(32), 4, **workers)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    ema = [weight.detach().clone() for weight in model.parameters()]
    history, global_step, first_epoch = [], 0, 0
    if args.resume and (saved := sorted(glob.glob("out/checkpoint-*"))):
        accelerator.load_state(saved[-1])
        global_step = int(saved[-1].rpartition("-")[2])
        first_epoch = global_step // 3

    for epoch in range(first_epoch, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch)["loss"]
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            history.append([epoch, loss.item()])
            if accelerator.sync_gradients:
                global_step += 1
                for average, weight in zip(ema, model.parameters(), strict=True):
                    average.lerp_(weight.detach(), 0.1)
                stepped(global_step)
                if global_step % 2 == 0:
                    history.append(evaluate(accelerator.unwrap_model(model), held_out))
                    os.makedirs(f"out/checkpoint-{global_step}", exist_ok=True)
                    reach(f"own save {global_step}")
                    accelerator.save_state(f"out/checkpoint-{global_step}")
        history.append(scheduler.get_last_lr())
    finish(accelerator.unwrap_model(model), ema, history, evaluate(accelerator.unwrap_model(model), held_out))


if __name__ == "__main__":
    main(options())
