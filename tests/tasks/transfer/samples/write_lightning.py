"""How lightning/ was written, by Lightning 2.6, which the tests do not need. The other folders hold made-up weights."""

from pathlib import Path

import fsspec
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Regression(lightning.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])]


if __name__ == "__main__":
    torch.manual_seed(0)
    saving = ModelCheckpoint("memory://run", every_n_epochs=1, save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=2, logger=False, callbacks=[saving], enable_progress_bar=False)
    trainer.fit(Regression(0.1), torch.utils.data.DataLoader(torch.ones(6, 2)))
    fsspec.filesystem("memory").get("/run/", f"{Path(__file__).with_name('lightning')}/checkpoints/", recursive=True)
