"""Lightning, with an EMA in the module, running means and a metric object."""

import copy
import json
import logging
import warnings

import lightning
import torchmetrics
from common import DataLoader, Net, Points, Stream, finish, options, os, reach, seed, stepped, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.ema = copy.deepcopy(self.net).requires_grad_(False)
        self.highest = torchmetrics.MaxMetric()
        self.history = []

    def training_step(self, batch, _index):
        loss = self.net(**batch)["loss"]
        self.highest(loss.detach())
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("highest", self.highest, on_step=False, on_epoch=True)
        self.history.append(loss.item())
        return loss

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        for average, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)
        stepped(self.global_step + 1)

    def validation_step(self, batch, _index):
        self.log("val_loss", self.net(**batch)["loss"], sync_dist=True)

    def on_train_epoch_end(self):
        self.history.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.net.parameters(), lr=0.01)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), "interval": "step"}
        ]


class SlowSaver(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if str(path).endswith("last.ckpt"):
            os.makedirs("out", exist_ok=True)
            open(path, "w").close()
            reach(f"own save {checkpoint['global_step']}")
        super().save_checkpoint(checkpoint, path, storage_options)


def main(args):
    seed()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    ranks = 2 if args.strategy else int(os.environ.get("WORLD_SIZE", "1"))
    callbacks = [ModelCheckpoint("out", save_last=True, every_n_train_steps=2)]
    if args.callback and "JOB" in os.environ:
        import stepsafe

        callbacks.append(stepsafe.LightningCallback(os.environ["JOB"], **json.loads(os.environ["OPTIONS"])))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=args.strategy or "auto",
        max_epochs=3,
        accumulate_grad_batches=2,
        val_check_interval=2 if args.reload else 3,
        limit_val_batches=2,
        reload_dataloaders_every_n_epochs=int(args.reload),
        callbacks=callbacks,
        plugins=[SlowSaver()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    workers = {"num_workers": args.workers, "persistent_workers": args.persistent}
    loader = DataLoader(Stream(20) if args.stream else Points(18 * ranks), 4, shuffle=not args.stream, **workers)
    model, held_out = Model(), DataLoader(Points(32), 4, **workers)
    if args.reload:
        data = lightning.LightningDataModule.from_datasets(Points(), Points(32))
        data.train_dataloader = lambda: DataLoader(Points(20 - trainer.current_epoch), 4, shuffle=True, **workers)
        data.val_dataloader = lambda: DataLoader(Points(32 + trainer.current_epoch), 4, **workers)
        trainer.fit(model, datamodule=data)
    else:
        trainer.fit(model, loader, held_out, ckpt_path="last" if args.resume else None)
    finish(model, model.history, trainer.validate(model, held_out, verbose=False), sorted(os.listdir("out")))


if __name__ == "__main__":
    main(options())
